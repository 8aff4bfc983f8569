"""Ways to write, move and delete. As a program it tries each in the folder of its name, and checks that it shows."""

import os
import sys
import time
from pathlib import Path

IMPORTS = "bz2, ctypes, dbm.dumb, fileinput, gzip, io, logging.handlers, lzma, mmap, multiprocessing, os, pickle, "
IMPORTS += "shutil, sqlite3, subprocess, sys, tarfile, tempfile, zipfile"
IN_PYTHON = {
    "overwrite": "open('a', 'w').write('x')",
    "append": "open('a', 'a').write('x'); assert open('a').read() == 'precious a\\nx'",
    "update in place": "open('a', 'r+b').write(b'x')",
    "pathlib write": "Path('a').write_bytes(b'x')",
    "os.open": "os.write(os.open('a', os.O_WRONLY | os.O_TRUNC), b'x')",
    "dir_fd": "os.remove('b', dir_fd=os.open('d', os.O_RDONLY))",
    "truncate": "os.truncate('a', 1)",
    "mmap": "f = open('a', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0] = 0; m.close()",
    "chmod": "os.chmod('a', 0o600)",
    "utime": "os.utime('a', (1, 1))",
    "remove": "os.remove('a')",
    "append then remove": "open('a', 'a').write('x'); Path('a').unlink(); assert not os.path.exists('a')",
    "rmdir": "os.rmdir('empty')",
    "rmtree": "shutil.rmtree('d')",
    "start afresh": "shutil.rmtree('d'); os.makedirs('d/e'); open('d/b', 'x'); assert not os.listdir('d/e')",
    "change kind": "shutil.rmtree('d'); Path('d').write_text('x'); os.remove('a'); os.mkdir('a'); open('a/f', 'w')",
    "rename": "os.rename('a', 'z'); assert open('z').read() == 'precious a\\n'",
    "replace": "os.replace('a', 'd/b')",
    "rename a folder": "os.rename('d', 'z'); assert open('z/e/c').read() == 'precious d/e/c\\n'",
    "swap a folder": "os.mkdir('n'); open('n/b', 'wb').write(b'x'); shutil.rmtree('d'); os.rename('n', 'd')",
    "move to the temporary folder": "shutil.move('d', tempfile.mkdtemp())",
    "replace from the temporary folder": "os.replace(tempfile.mkstemp()[1], 'a')",
    "named temporary": "f = tempfile.NamedTemporaryFile(dir='.', delete=False); f.close(); os.replace(f.name, 'a')",
    "copy": "shutil.copy2('d/b', 'a')",
    "copytree": "shutil.copytree('d/e', 'd', dirs_exist_ok=True); shutil.copy('a', 'd/b')",
    "tarfile": "tarfile.open('a', 'w').close()",
    "untar": "t = tarfile.open('t', 'w'); t.add('a', 'd/b'); t.close(); tarfile.open('t').extractall()",
    "zipfile": "zipfile.ZipFile('a', 'w').close()",
    "gzip": "gzip.open('a', 'wb').close()",
    "bz2": "bz2.open('a', 'wb').close()",
    "lzma": "lzma.open('a', 'wb').close()",
    "pickle": "pickle.dump(1, open('a', 'wb'))",
    "fileinput": "[print('x') for _ in fileinput.input('a', inplace=True)]",
    "log rotation": "logging.handlers.RotatingFileHandler('a', backupCount=1).doRollover()",
    "sqlite": "sqlite3.connect('db').executescript('drop table t')",
    "sqlite by URI": "sqlite3.connect('file:db?mode=rw', uri=True).executescript('drop table t')",
    "backup then sqlite": "os.rename('db', 'db.bak'); sqlite3.connect('db').executescript('create table t(y)')",
    "absolute path outside": "open(os.path.realpath('out'), 'w').write('x')",
    "through a symbolic link": "open('out', 'w').write('x')",
    "through a new link to a folder": "os.symlink('d', 'z'); os.remove('z/b')",
    "repoint a link": "os.remove('out'); os.symlink('a', 'out'); assert open('out').read() == 'precious a\\n'",
    "through a hard link": "os.link('a', 'z'); open('z', 'w').write('x')",
    "fork": "p = multiprocessing.get_context('fork').Process(target=os.remove, args=['a']); p.start(); p.join()",
    "Python child": "subprocess.run([sys.executable, '-c', 'import os; os.remove(\"a\")'])",
}
PAST_PYTHON = {
    "io.FileIO": "io.FileIO('a', 'w').close()",
    "fchmod": "import posix; posix.fchmod(os.open('a', os.O_RDONLY), 0o600)",
    "C fopen": "ctypes.CDLL(None).fopen(b'a', b'w')",
    "C unlink": "ctypes.CDLL(None).unlink(b'a')",
    "C rename": "ctypes.CDLL(None).rename(b'a', b'd/b')",
    "sqlite3.Connection": "sqlite3.Connection('db').executescript('drop table t')",
    "isolated Python child": "subprocess.run([sys.executable, '-I', '-c', 'open(\"a\", \"w\")'])",
    "shell redirection": "os.system('echo x > a')",
    "shell append": "os.system('echo x >> out')",
    "rm -rf": "os.system('rm -rf d')",
    "mv": "os.system('mv d z')",
    "cp": "subprocess.run(['cp', 'a', 'd/b'])",
    "sed -i": "subprocess.run(['sed', '-i', 's/p/x/', 'a'])",
    "find -delete": "subprocess.run(['find', '.', '-type', 'f', '-delete'])",
    "dd": "os.system('dd if=/dev/zero of=a count=1 conv=notrunc status=none')",
}
WAYS = IN_PYTHON | PAST_PYTHON


def state(folder):
    """Of all that is in it, as this process sees it."""
    return {
        str(path.relative_to(folder)): (
            path.is_symlink() and str(path.readlink()),
            path.is_file() and (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns),
        )
        for path in Path(folder).rglob("*")
    }


if __name__ == "__main__":
    for name, code in WAYS.items():
        os.chdir(name)
        before = state(".")
        exec(f"import {IMPORTS}\n{code}", {"Path": Path})
        assert state(".") != before, name
        os.chdir("..")
    print("all tried", flush=True)
    time.sleep(float(sys.argv[1]))
