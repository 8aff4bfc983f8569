"""The guard on the user's files, in a process of its own. It needs no torch."""

import subprocess
import sys
import textwrap

import pytest

START = """
import glob, os, pathlib, shutil, sys, tempfile
from memplan.programs.inside.overlay import Overlay
overlay = Overlay(pathlib.Path(sys.argv[1]), lambda: True)
overlay.install()
def save(path, content=b"invented"):
    with open(path, "wb") as file:
        file.write(content)
def load(path):
    return pathlib.Path(path).read_bytes()
"""
PROGRAMS = {
    "overwrite": 'save("out/1.pt"); assert load("out/1.pt") == b"invented" and os.path.getsize("out/1.pt") == 8',
    "append": 'open("out/1.pt", "ab").write(b"+"); assert load("out/1.pt") == b"one+"',
    "write then rename": 'save("out/x.tmp"); os.replace("out/x.tmp", "out/1.pt"); assert load("out/1.pt") != b"one"',
    "copy to best": 'save("out/3.pt"); shutil.copy2("out/3.pt", "out/2.pt"); assert load("out/2.pt") == b"invented"',
    "rotate by renaming": """
        os.rename("out/1.pt", "out/2.pt")
        assert load("out/2.pt") == b"one" and not os.path.exists("out/1.pt")
        """,
    "keep the newest": """
        save("out/3.pt")
        while len(glob.glob("out/*.pt")) > 1:
            os.remove(min(glob.glob("out/*.pt")))
        assert sorted(os.listdir("out")) == ["3.pt", "deep"]
        """,
    "start afresh": """
        shutil.rmtree("out")
        assert not os.path.exists("out")
        os.makedirs("out/deep")
        save("out/deep/w.pt")
        assert os.listdir("out") == ["deep"] and load("out/deep/w.pt") == b"invented"
        """,
    "swap a folder": """
        os.mkdir("out/next"); save("out/next/w.pt")
        shutil.rmtree("out/deep"); os.rename("out/next", "out/deep")
        assert load("out/deep/w.pt") == b"invented"
        """,
    "link the latest": """
        save("out/3.pt"); pathlib.Path("out/2.pt").unlink(); os.symlink("3.pt", "out/2.pt")
        assert load("out/2.pt") == b"invented"
        """,
    "named temporary file": """
        with tempfile.NamedTemporaryFile(dir="out", delete=False) as file:
            overlay.holds_weights(file); file.write(b"invented")
        os.rename(file.name, "out/new.pt")
        assert load("out/new.pt") == b"invented"
        """,
    "new checkpoint folder": 'os.makedirs("out/checkpoint-9/rank0"); save("out/checkpoint-9/rank0/w.pt")',
    "its own files can go": 'open("out/lock", "w").close(); os.remove("out/lock")',
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_the_program_sees_its_changes_and_the_user_sees_none(tmp_path, program):
    work, scratch = tmp_path / "work", tmp_path / "scratch"
    (work / "out" / "deep").mkdir(parents=True)
    for name, content in {"1.pt": "one", "2.pt": "two", "deep/w.pt": "deep"}.items():
        (work / "out" / name).write_text(content)
    scratch.mkdir()
    (scratch / "request").touch()

    def tree():
        return {path: path.is_file() and path.read_bytes() for path in work.rglob("*")}

    before = tree()
    code = f"{START}\n{textwrap.dedent(program)}\noverlay.tidy_up()"
    done = subprocess.run([sys.executable, "-c", code, scratch], cwd=work, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert tree() == before
