"""What whole commands leave behind, and what they send."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.scripts import HEAD, run, said, write

SAVES = """
    import os, sys, safetensors.torch
    folder = f"out-{os.getpid()}"
    os.mkdir(folder)
    log = open(f"{folder}/log.txt", "w")
    for _ in range(3):
        step(torch.empty(int(sys.argv[1]), 1024, device="cuda"))
    log.write(sys.argv[1])
    for name in ("best.pt", f"{folder}/last.pt", os.environ["TORCH_HOME"] + "/mine"):
        torch.save(model.state_dict(), name)
        model.load_state_dict(torch.load(name))
    safetensors.torch.save_file({"w": torch.ones(3)}, "best.pt")
    assert safetensors.safe_open("best.pt", "pt").keys() == ["w"]
    """


@pytest.fixture
def work(tmp_path, monkeypatch):
    for name in ("work", "hub"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "hub"))
    (tmp_path / "work" / "best.pt").write_text("real")
    yield tmp_path / "work"
    assert (tmp_path / "work" / "best.pt").read_text() == "real" and not list((tmp_path / "hub").iterdir())


def test_a_search_leaves_and_lists_one_runs_files(cli, work):
    done = cli("fit --gpu t4 --json --guard python --", sys.executable, write(work, SAVES), "{batch}")
    assert done.returncode == 0, done.stderr
    [folder], report = work.glob("out-*"), said(json.loads(done.stdout))
    assert [path.name for path in folder.iterdir()] == ["log.txt"] and report.count("out-") == 2
    assert f"left behind: {folder.name}/log.txt." in report and "Python's guard, not the kernel's (as asked)" in report


def test_a_check_leaves_one_runs_files(cli, work):
    write(work, SAVES)
    table = f'[workloads.{{}}]\ncommand = ["{sys.executable}", "train.py", "{{}}"]\n'
    (work / "memplan.toml").write_text(table.format("a", 2) + table.format("b", 3) + 'guard = "kernel"\n')
    done = cli("check --gpu t4 --jobs 1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [path.read_text() for path in work.glob("out-*/*")] == ["2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --gpu t4 --guard none -- python train.py", "--guard must be"),
        ("fit resnet18 --gpu t4 --discard-files", "is for a script"),
    ],
)
def test_bad_input(cli, arguments, message):
    done = cli(arguments)
    assert done.returncode == 2 and message in done.stderr


def test_nothing_is_written_to_the_hub_or_trackio_and_no_other_gpu_is_seen(cli, work, monkeypatch):
    requests = []

    class Hub(BaseHTTPRequestHandler):
        def answer(self):
            requests.append(f"{self.command} {self.path}")
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"[]")

        do_GET = do_POST = do_PUT = do_DELETE = answer

    (work / "trackio.py").write_text("def init(project, name=None, space_id=None): return space_id\nsync = exit")
    head = """if True:
        import huggingface_hub as hub, os, trackio
        from huggingface_hub import delete_repo, upload_file
        delete_repo("me/model")
        """
    body = """
        step(torch.ones(8, 1024))
        api = hub.HfApi()
        upload_file(path_or_fileobj=b"x", path_in_repo="x", repo_id="me/model")
        api.super_squash_history("me/model"), api.delete_branch("me/model", branch="old")
        api.update_repo_settings("me/model", private=False), api.move_repo("me/model", "me/other")
        api.create_bucket("me/bucket"), api.batch_bucket_files("me/bucket", add=[(b"x", "x")], delete=["y"])
        api.delete_bucket("me/bucket")
        assert api.get_paths_info("me/model", ["x"]) == []
        assert trackio.init("project", None, "me/space") is trackio.sync(1) is None
        assert "TRACKIO_SERVER_URL" not in os.environ and int(os.environ["CUDA_VISIBLE_DEVICES"]) < 0
        assert not (torch.backends.mps.is_available() or torch.mps.is_available() or torch.xpu.is_available())
        open("log.txt", "w").write("text")
        """
    # As on a machine that has both.
    pretend = "\nimport torch; torch._C._mps_is_available = torch._C._xpu_getDeviceCount = lambda: 1\n"
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {"HF_ENDPOINT": address, "HF_HOME": work.parent, "TRACKIO_SERVER_URL": address}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("HF_TOKEN", "hf_none")
        code, found, errors = run(cli, write(work, body, head + pretend + HEAD), "--gpu t4 --discard-files")
        server.shutdown()
    assert code == 0, errors
    assert [request for request in requests if "GET" not in request] == ["POST /api/models/me/model/paths-info/main"]
    assert "/api/repos/delete was skipped" in said(found) and "The kernel's guard" in said(found)
    assert sorted(path.name for path in work.iterdir()) == ["best.pt", "trackio.py", "train.py"]
