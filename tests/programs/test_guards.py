"""The guards on the user's files, with programs that need no torch."""

import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import textwrap
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from memplan import Command
from memplan.findings import Note
from memplan.programs.guard import layout
from memplan.programs.launch import run_as_it_is
from tests.conftest import ROOT
from tests.support import file_ways
from tests.support.file_ways import PAST_PYTHON, WAYS, state
from tests.support.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernel's guard is Linux's")
both_guards = pytest.mark.parametrize("guard", ["kernel", "python"])
as_root = pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="it mounts, and changes its user")
HEAD = """
import os, pathlib, shutil, subprocess, time
from memplan.programs.guard import layout
scratch = os.environ[layout.FOLDER_VARIABLE]
def save(name, content=b"\\0invented"):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(name, "wb" if isinstance(content, bytes) else "w") as file:
        file.write(content)
"""
LAUNCH = """
import sys
from memplan import Command
from memplan.programs.launch import run_as_it_is
command = Command(sys.argv[2:], guard=sys.argv[1], output="shown")
ending = run_as_it_is(command, command.words(1), {}, lambda _: True)
print(ending.notes)
sys.exit(ending.exit_code)
"""


@pytest.fixture
def work(tmp_path, monkeypatch):
    for name in ("work", "scratch"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return tmp_path / "work"


def run(body, guard, look=lambda _: True, **options):
    """The files that each kind of note lists."""
    command = Command([sys.executable, "-c", HEAD + textwrap.dedent(body)], guard=guard, **options)
    ending = run_as_it_is(command, command.words(1), {}, look)
    assert (ending.exit_code, ending.guard) == (0, guard), ending.output
    return {note.kind: dict(note.figures).get("files") for note in ending.notes}


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def prepare_ways(work):
    """Returns a function that names the ways whose files have changed."""
    for way in WAYS:
        make(work / way, {name: f"precious {name}\n" for name in ("a", "d/b", "d/e/c")})
        make(work.parent / "outside", {way: "precious"})
        (work / way / "empty").mkdir()
        (work / way / "out").symlink_to(work.parent / "outside" / way)
        with closing(sqlite3.connect(work / way / "db")) as database:
            database.executescript("pragma synchronous = off; create table t(x)")
    before = {way: state(work / way) for way in WAYS}
    return lambda: {way for way in WAYS if not before[way].items() <= state(work / way).items()}


def launch(guard, *words):
    return [sys.executable, "-c", LAUNCH, guard, *map(str, words)]


@both_guards
def test_the_program_sees_each_change_and_the_user_only_those_past_pythons_guard(work, guard):
    damaged = prepare_ways(work)
    done = subprocess.run(launch(guard, file_ways.__file__, 0), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(WAYS) >= 40 and damaged() == (set() if guard == "kernel" else set(PAST_PYTHON))
    assert not list((work.parent / "scratch").iterdir())
    # What has only moved is not new. But Python's guard has missed overwrites here, so it lets backups through.
    for way in ("rename", "rename a folder", "log rotation"):
        assert (names_in(work / way) == names_in(work / "remove")) == (guard == "kernel")


@both_guards
def test_a_killed_memplan_leaves_no_damage_no_process_and_in_the_end_no_scratch(work, guard):
    damaged, expected = prepare_ways(work), set() if guard == "kernel" else set(PAST_PYTHON)
    with_daemon = ["sh", "-c", '(setsid sleep 60 &); exec "$@"', "sh", sys.executable, file_ways.__file__, 60]
    with subprocess.Popen(launch(guard, *with_daemon), stdout=subprocess.PIPE, text=True) as memplan:
        assert memplan.stdout.readline() == "all tried\n"
        family = psutil.Process(memplan.pid).children(recursive=True)
        run("", guard)
        assert damaged() == expected and len(family) == 3 and len(list((work.parent / "scratch").iterdir())) == 1
        memplan.kill()
        assert memplan.stdout.read() == ""  # each of them held it open
    assert wait_until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family))
    run("", guard)
    assert damaged() == expected and not list((work.parent / "scratch").iterdir())


@as_root
@pytest.mark.parametrize("user", ["root", "root without CAP_SYS_ADMIN", "nobody"])
def test_any_user_is_guarded_with_mounts_below_and_files_of_others(user):
    if not os.access(python := "/usr/bin/python3", os.X_OK):
        pytest.skip("needs a Python that anyone may run")
    with tempfile.TemporaryDirectory(dir="/tmp") as top, tempfile.TemporaryDirectory(dir="/dev/shm") as shared:
        work, packages = Path(top, "work"), Path(top, "packages")
        damaged = prepare_ways(work)
        for package in (ROOT / "memplan", ROOT / "gpu_catalog", Path(psutil.__file__).parent):
            shutil.copytree(package, packages / package.name)
        shutil.copy(file_ways.__file__, packages)
        make(work, {"top": "precious", "a, b:c/hidden": "", "bound": "", "group/theirs": "precious", "locked/f": ""})
        make(Path(top), {"disk/f": "precious", "single": "precious", "elsewhere/deep/f": "precious"})
        make(Path(shared), {"f": "precious"})
        subprocess.run(["chown", "-R", "nobody:nogroup", top, shared], check=True)
        subprocess.run("chown -R 7:7 group locked ../elsewhere; chmod -R a+w group ../elsewhere", shell=True, cwd=work)
        files = f"top 'a, b:c/f' bound group/theirs {shared}/f {top}/elsewhere/deep/f"
        script = f"""
            for file in {files}; do echo x > "$file"; grep -q x "$file"; done
            echo text > group/new.txt
            [ $(id -u) = 0 ] || ! touch locked/new
            {python} {packages}/file_ways.py 0
            """
        become = {"root": "", "nobody": "setpriv --reuid=nobody --regid=nogroup --clear-groups"}
        outer = f"""
            mount --bind ../disk 'a, b:c'; mount --bind ../single bound
            {become.get(user, "setpriv --bounding-set=-sys_admin")} "$@"
            grep -L precious {files}
            """
        inner = launch("kernel", "sh", "-ec", script, f"--output={top}/elsewhere/deep")[1:]
        environment = {"PATH": os.defpath, "PYTHONPATH": str(packages), "TMPDIR": top, "HOME": top}
        words = ["unshare", "-m", "sh", "-c", outer, "sh", python, *inner]
        done = subprocess.run(words, cwd=work, env=environment, capture_output=True, text=True)
        assert "all tried" in done.stdout and done.stdout.endswith(")\n"), done.stdout + done.stderr
        assert not (work / "rename a folder" / "z").exists()
        assert not damaged() and (work / "group/new.txt").read_text() == "text\n"
        assert not list(Path(top).glob("memplan-run-*"))


@as_root
def test_scratch_space_on_an_overlay_as_in_a_container_is_no_obstacle(work):
    make(work, {"a": "precious"})
    mount = "mkdir ../u ../w; mount -t overlay o -o lowerdir=../scratch,upperdir=../u,workdir=../w ../scratch"
    words = launch("kernel", "sh", "-c", "rm a; echo text > log.txt")
    subprocess.run(["unshare", "-m", "sh", "-ec", f'{mount}; "$@"', "sh", *words], check=True)
    assert names_in(work) == ["a", "log.txt"]


@as_root
def test_a_mount_that_can_have_no_overlay_is_read_only_and_named(work):
    make(work, {"0/a": "precious"})
    stack = "for n in 1 2; do mkdir $n u$n w$n; mount -t overlay o -olowerdir=$((n-1)),upperdir=u$n,workdir=w$n $n;done"
    words = ["unshare", "-m", "sh", "-ec", f'{stack}; "$@"; cat 2/a', "sh", *launch("kernel", "sh", "-c", "! rm 2/a")]
    done = subprocess.run(words, capture_output=True, text=True)  # the kernel stacks no third overlay
    assert "FILES_READ_ONLY" in done.stdout and done.stdout.endswith("precious"), done.stderr


def test_where_the_kernel_refuses_python_steps_in_unless_the_user_insists(work):
    make(work, {"a": "precious"})
    for guard, words in {"auto": "PYTHON_GUARD", "kernel": "--guard kernel cannot be had here"}.items():
        # A user namespace with no users in it may make no other.
        refused = ["unshare", "--user", *launch(guard, sys.executable, "-c", "import os; os.remove('a')")]
        done = subprocess.run(refused, capture_output=True, text=True)
        assert words in done.stdout + done.stderr and "unshare: Operation not permitted" in done.stdout + done.stderr
    assert names_in(work) == ["a"]


@both_guards
@pytest.mark.parametrize("discards", [False, True])
def test_text_and_downloads_stay_and_checkpoints_go(work, guard, discards, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(cache := work.parent / "cache"))
    make(work, {"old.log": "precious"})
    make(cache, {"refs/main": "precious"})
    body = """
        save("data/images.gz")
        layout.mark_model(scratch)
        for name in "old.log new.log out/args.yaml out/checkpoint-9/state.json out/latest".split():
            save(name, "text")
        for name in "out/last.pt out/checkpoint-9/w.pt only/weights/w".split():
            save(name)
        save("plain.pt", b"looks like text")
        os.chdir(os.environ["HF_HOME"])
        save("refs/main", "text"); save("blobs/1.incomplete"); os.rename("blobs/1.incomplete", "blobs/1")
        os.symlink("blobs/1", "model.safetensors")
        save("mine.pt", bytes(77)); layout.append(scratch, "saved", 77)
        """
    notes = run(body, guard, discard_files=discards)
    left = [] if discards else ["data/images.gz", "new.log", "out/args.yaml"]
    assert names_in(work) == sorted([*left, "old.log"]) and sorted(notes.get(Note.FILES_LEFT, ())) == left
    assert sorted(path.name for path in work.rglob("*") if path.is_dir()) == ([] if discards else ["data", "out"])
    assert notes[Note.FILES_SPARED] == ("old.log",) and "out/last.pt" in notes[Note.FILES_DISCARDED]
    assert names_in(cache) == ["blobs/1", "model.safetensors", "refs/main"]
    assert (work / "old.log").read_text() == (cache / "refs/main").read_text() == "precious"


def test_what_a_real_job_makes_meanwhile_is_neither_replaced_nor_added_to(work):
    make(work.parent, {"elsewhere/f": ""})

    def real_job(_):
        if not names_in(work) and (signs := list((work.parent / "scratch").glob("*/written"))):
            make(work, {"log.txt": "real", "run/real.txt": "real"})
            (work / "linked").symlink_to("../elsewhere")
            (work / "dangling.txt").symlink_to("../elsewhere/made")
            signs[0].unlink()
        return True

    body = """
        for name in ("log.txt", "run/dry.txt", "linked/dry.txt", "dangling.txt", f"{scratch}/written"):
            save(name, "dry")
        while os.path.exists(name):
            time.sleep(0.01)
        """
    assert Note.FILES_LEFT not in run(body, "kernel", real_job)
    assert names_in(work) == ["dangling.txt", "log.txt", "run/real.txt"] and (work / "log.txt").read_text() == "real"
    assert names_in(work.parent / "elsewhere") == ["f"]


@pytest.mark.parametrize(
    ("backup", "kept"),
    [
        ("os.rename('d/db', 'new.bak')", "new.bak"),
        ("os.replace('d/db', 'old.bak')", "old.bak.memplan-1"),
        ("shutil.copy('d/db', 'copy.pt')", "copy.pt"),
        ("os.rename('d', 'd.old'); os.mkdir('d')", "d.old/db"),
    ],
)
def test_pythons_guard_lets_the_backup_through_if_it_misses_the_overwrite(work, backup, kept):
    make(work, {"d/db": "\0precious", "old.bak": "older"})
    run(f"layout.mark_model(scratch); {backup}", "python", discard_files=True)
    assert names_in(work) == ["d/db", "old.bak"]
    notes = run(f"layout.mark_model(scratch); {backup}; os.system('echo x > d/db')", "python", discard_files=True)
    assert notes[Note.BACKUPS_LEFT] == (kept,) and (work / kept).read_text() == "\0precious"
    assert (work / "old.bak").read_text() == "older"


@both_guards
def test_scratch_space_stays_bounded_and_old_checkpoints_still_load(work, guard):
    body = """
        layout.mark_model(scratch)
        def held_bytes():
            files = [file for file in layout.files_in(f"{scratch}/layers") if file.endswith(".pt")]
            return sum({status.st_ino: status.st_size for status in map(os.stat, files)}.values())
        for name in ["best", *(f"step-{step}" for step in range(1000))]:
            with open(f"{name}.pt", "wb") as file:
                file.write(name.encode())
                file.truncate(2**26)  # a hole, so that this test needs no 64 GB if it fails
        deadline = time.time() + 10
        while held_bytes() > 2**29:
            assert time.time() < deadline
            time.sleep(0.1)
        starts = {name: open(f"{name}.pt", "rb").read(8).rstrip(b"\\0") for name in ("best", "step-3")}
        assert starts["best"] == b"best" and starts["step-3"].startswith(b"step-")
        """
    assert Note.FILES_THINNED in run(body, guard) and not names_in(work)


def test_a_servers_socket_still_answers(work):
    with socket.socket(socket.AF_UNIX) as server, tempfile.TemporaryDirectory(dir="/tmp") as folder:
        server.bind(f"{folder}/socket")
        server.listen()
        run(f"import socket; s = socket.socket(socket.AF_UNIX); s.connect('{folder}/socket'); s.send(b'hi')", "kernel")
        with server.accept()[0] as connection:
            assert connection.recv(2) == b"hi"


def test_a_scratch_path_is_valid_on_windows(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(os, "sep", "\\")
        copy = layout.mirrored(r"T:\scratch", r"C:\runs\best.pt")
        back = layout.unmirrored(r"T:\scratch", copy)
    assert (copy, back) == (r"T:\scratch\C%\runs\best.pt", r"C:\runs\best.pt")
