"""The guards on the user's files, with programs that need no torch."""

import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from memplan.findings import Doubt, Note
from memplan.guard import layout
from memplan.guard.layout import LANDLOCK, NAMESPACE, PYTHON
from tests.conftest import ROOT
from tests.support import container, file_ways
from tests.support.container import IN_CONTAINER
from tests.support.file_ways import PAST_PYTHON, WAYS, state
from tests.support.guarded import ending_of, every_guard, kernel_guards, listed, make, names_in, run
from tests.support.waiting import wait_until

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it mounts, and changes its user")
LAUNCH = """
import sys
from memplan import Command
from memplan.programs.launch import run_as_it_is
command = Command(sys.argv[2:], guard=sys.argv[1], output="shown")
ending = run_as_it_is(command, command.words(1), {}, lambda _: True)
print(ending.aftermath)
sys.exit(ending.exit_code)
"""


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
    """Return a command line that ends up behind this guard with no help, as a user's would."""
    surroundings = IN_CONTAINER if guard == LANDLOCK else []
    return [*surroundings, sys.executable, "-c", LAUNCH, "python" if guard == PYTHON else "auto", *map(str, words)]


def damage_allowed(guard):
    return set(PAST_PYTHON) if guard == PYTHON else set()


@every_guard
def test_the_program_sees_each_change_and_the_user_only_those_past_pythons_guard(work, guard):
    damaged = prepare_ways(work)
    before = state(work)
    done = subprocess.run(launch(guard, file_ways.__file__, 0), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(WAYS) >= 40 and damaged() == damage_allowed(guard)
    assert guard == PYTHON or (state(work) == before and f"'how', '{guard}'" in done.stdout)
    assert not list((work.parent / "scratch").iterdir())


@every_guard
def test_a_killed_memplan_leaves_no_damage_no_process_and_in_the_end_no_scratch(work, guard):
    damaged = prepare_ways(work)
    scratch = work.parent / "scratch"
    with_daemon = ["sh", "-c", '(setsid sleep 60 &); exec "$@"', "sh", sys.executable, file_ways.__file__, 60]
    with subprocess.Popen(launch(guard, *with_daemon), stdout=subprocess.PIPE, text=True) as memplan:
        assert memplan.stdout.readline() == "all tried\n"
        family = psutil.Process(memplan.pid).children(recursive=True)
        run("", guard)  # which must not take the other run's scratch folder for abandoned
        assert damaged() == damage_allowed(guard) and len(list(scratch.iterdir())) == 1
        assert "sleep" in {process.name() for process in family}
        memplan.kill()
    assert wait_until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family))
    run("", guard)
    assert damaged() == damage_allowed(guard) and not list(scratch.iterdir())


@kernel_guards
@pytest.mark.parametrize("victims", ["memplan", "all of memplan's own"])
def test_a_kill_in_the_middle_of_the_changes_lets_none_through(work, guard, victims):
    make(work, {f"d/{number}": "precious" for number in range(300)})
    before = state(work)
    harm = "for n in $(seq 0 299); do echo x > d/$n; rm d/$n; touch new$n; [ $n = 9 ] && echo begun; done; sleep 2"
    with subprocess.Popen(launch(guard, "sh", "-c", harm), stdout=subprocess.PIPE, text=True) as memplan:
        assert memplan.stdout.readline() == "begun\n"
        family = psutil.Process(memplan.pid).children(recursive=True)
        memplan.kill()
        for process in family[:2] if victims != "memplan" else ():  # the supervisor and the keeper
            process.send_signal(9) if process.is_running() else None
    assert wait_until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family))
    assert state(work) == before


@as_root
@kernel_guards
@pytest.mark.parametrize("user", ["root", "root without CAP_SYS_ADMIN", "nobody"])
def test_any_user_is_guarded_with_mounts_below_and_files_of_others(user, guard):
    python = "/usr/bin/python3"
    version = subprocess.run(["sh", "-c", f"{python} -V"], capture_output=True, text=True).stdout
    if not version.startswith(f"Python 3.{sys.version_info.minor}."):
        pytest.skip("needs a Python like this one that anyone may run")
    with tempfile.TemporaryDirectory(dir="/tmp") as top, tempfile.TemporaryDirectory(dir="/dev/shm") as shared:
        work, packages = Path(top, "work"), Path(top, "packages")
        damaged = prepare_ways(work)
        for package in (ROOT / "memplan", ROOT / "gpu_catalog"):
            shutil.copytree(package, packages / package.name)
        for program in (file_ways, container):
            shutil.copy(program.__file__, packages)
        (packages / "installed").mkdir()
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
            mount --bind -o ro {Path(psutil.__file__).parents[1]} {packages}/installed
            {become.get(user, "setpriv --bounding-set=-sys_admin")} "$@"
            grep -L precious {files}
            """
        inner = launch(NAMESPACE, "sh", "-ec", script, f"--output={top}/elsewhere/deep")[1:]
        if guard == LANDLOCK:
            inner = [f"{packages}/container.py", IN_CONTAINER[-1], python, *inner]
        environment = {"PATH": os.defpath, "PYTHONPATH": f"{packages}:{packages}/installed", "TMPDIR": top, "HOME": top}
        words = ["unshare", "-m", "sh", "-c", outer, "sh", python, *inner]
        done = subprocess.run(words, cwd=work, env=environment, capture_output=True, text=True)
        assert "all tried" in done.stdout and done.stdout.endswith(")\n"), done.stdout + done.stderr
        assert f"'how', '{guard}'" in done.stdout
        assert not damaged() and not (work / "rename a folder" / "z").exists() and not (work / "group/new.txt").exists()
        assert not list(Path(top).glob("memplan-run-*"))


@as_root
def test_scratch_space_on_an_overlay_as_in_a_container_is_no_obstacle(work):
    make(work, {"a": "precious"})
    mount = "mkdir ../u ../w; mount -t overlay o -o lowerdir=../scratch,upperdir=../u,workdir=../w ../scratch"
    words = launch(NAMESPACE, "sh", "-c", "rm a; echo text > log.txt")
    subprocess.run(["unshare", "-m", "sh", "-ec", f'{mount}; "$@"', "sh", *words], check=True)
    assert names_in(work) == ["a"]


@as_root
def test_a_mount_that_can_have_no_overlay_is_read_only_and_named(work):
    make(work, {"0/a": "precious"})
    stack = "for n in 1 2; do mkdir $n u$n w$n; mount -t overlay o -olowerdir=$((n-1)),upperdir=u$n,workdir=w$n $n;done"
    words = ["unshare", "-m", "sh", "-ec", f'{stack}; "$@"; cat 2/a', "sh", *launch(NAMESPACE, "sh", "-c", "! rm 2/a")]
    done = subprocess.run(words, capture_output=True, text=True)  # the kernel stacks no third overlay
    assert "FILES_READ_ONLY" in done.stdout and done.stdout.endswith("precious"), done.stderr


@every_guard
@pytest.mark.parametrize("keeps", [False, True])
def test_new_files_stay_only_if_asked_for_and_weights_never(work, guard, keeps):
    cache = work.parent / "cache"
    make(work, {"old.log": "precious"})
    body = """
        for name in "old.log new.log out/args.yaml stage-1.done".split():
            save(name, "text")
        save(os.environ["HF_HOME"] + "/features.npy")
        save("out/last.pt", bytes(77)); layout.log(scratch, layout.SAVED, 77)
        shutil.copy("out/last.pt", "out/best.pt")
        os.makedirs("empty/folder")
        """
    found = run(body, guard, keep_files=keeps)
    left = ["new.log", "out/args.yaml", "stage-1.done"] if keeps else []
    assert names_in(work) == sorted([*left, "old.log"]) and sorted(found.get(Note.FILES_LEFT, ())) == left
    assert [path.name for path in work.rglob("*") if path.is_dir()] == (["out"] if keeps else [])
    assert found[Note.FILES_SPARED] == ("old.log",) and "out/last.pt" in found[Note.FILES_DISCARDED]
    assert names_in(cache) == (["features.npy"] if keeps else [])
    assert (work / "old.log").read_text() == "precious"


@kernel_guards
def test_shared_memory_and_other_temporary_folders_keep_nothing(work, guard):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shared, tempfile.TemporaryDirectory(dir="/var/tmp") as other:
        body = f"""
            import multiprocessing
            save("{shared}/f"); save("{other}/f")
            with multiprocessing.Pool(2) as pool, multiprocessing.Manager() as manager:
                assert pool.map(os.path.exists, ["{shared}/f", "{other}/f"]) == [True, True]
                assert manager.list([1])[0] == 1
            """
        run(body, guard)
        assert not names_in(Path(shared)) and not names_in(Path(other))


def test_what_landlock_cannot_allow_is_refused_and_named(work):
    ending = ending_of(["sh", "-c", "mkdir build && cd build"], LANDLOCK)
    assert ending.exit_code and listed(ending)[Doubt.GUARD_REFUSED] == (f"entering the new folder {work}/build",)
    body = "os.mkdir('run'); os.chdir('run'); save('f'); subprocess.run(['cat', 'f'], check=True)"
    assert Doubt.GUARD_REFUSED not in run(body, LANDLOCK) and not list(work.iterdir())


@kernel_guards
def test_a_signal_reaches_only_the_programs_own_processes(work, guard):
    with subprocess.Popen(["sleep", "60"]) as stranger:
        body = f"""
            os.kill({stranger.pid}, 9)
            subprocess.run("kill {stranger.pid}", shell=True, check=True)
            own = subprocess.Popen(["sleep", "60"])
            own.terminate()
            assert own.wait() == -15
            """
        try:
            found = run(body, guard)
            assert stranger.poll() is None and found[Note.HELD_BACK] == ("a signal to sleep",)
        finally:
            stranger.kill()


@kernel_guards
def test_any_python_is_guarded_whatever_its_version(work, guard):
    found = (Path.home() / ".pyenv/versions").glob("*/bin/python")
    pythons = [
        python for python in found if python.parents[1].name.split(".")[:2] in (["2", "7"], ["3", "6"], ["3", "8"])
    ]
    make(work, {"a": "precious"})
    for python in [*pythons, sys.executable]:
        ending = ending_of([python, "-c", "import os; os.remove('a'); assert not os.listdir('.')"], guard)
        assert (ending.exit_code, ending.output) == (0, "") and names_in(work) == ["a"]


def test_what_a_real_job_makes_meanwhile_is_never_replaced(work):
    make(work.parent, {"elsewhere/f": ""})

    def real_job(_):
        if not names_in(work) and (signs := list((work.parent / "scratch").glob("*/run/written"))):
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
    run(body, NAMESPACE, real_job, keep_files=True)
    assert names_in(work) == ["dangling.txt", "log.txt", "run/dry.txt", "run/real.txt"]
    assert (work / "log.txt").read_text() == "real"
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
    run(f"layout.mark_model(scratch); {backup}", PYTHON)
    assert names_in(work) == ["d/db", "old.bak"]
    notes = run(f"layout.mark_model(scratch); {backup}; os.system('echo x > d/db')", PYTHON)
    assert notes[Note.BACKUPS_LEFT] == (kept,) and (work / kept).read_text() == "\0precious"
    assert (work / "old.bak").read_text() == "older"


@every_guard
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


def test_a_scratch_path_is_valid_on_windows(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(os, "sep", "\\")
        copy = layout.mirrored(r"T:\scratch", r"C:\runs\best.pt")
        back = layout.unmirrored(r"T:\scratch", copy)
    assert (copy, back) == (r"T:\scratch\C%\runs\best.pt", r"C:\runs\best.pt")


@as_root
@pytest.mark.parametrize("size", ["64k", "2m"], ids=["from the start", "by the program's writes"])
def test_a_full_temporary_folder_is_named(work, size):
    words = launch(LANDLOCK, "sh", "-c", "head -c 9000000 /dev/zero > large")
    mount = f'mount -t tmpfs -o size={size} none ../scratch; "$@"'
    done = subprocess.run(["unshare", "-m", "sh", "-ec", mount, "sh", *words], capture_output=True, text=True)
    assert "scratch, is full. Point TMPDIR at a disk with room." in done.stderr and not names_in(work)
