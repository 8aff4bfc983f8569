"""Stand-ins for the weights on a hub, which is a server of the test's own."""

import json

import pytest

from gpu_catalog import MIB
from tests.support.scripts import run, write
from tests.support.servers import Handler, web_server

COMMITS = {"main": "a" * 40, "large": "b" * 40}


def header_of(elements):
    entry = {"dtype": "F32", "shape": [elements], "data_offsets": [0, 4 * elements]}
    text = json.dumps({"weight": entry}).encode()
    return len(text).to_bytes(8, "little") + text


class BusyHub(Handler):
    """It turns away the first request for each file's contents."""

    def do_HEAD(self):
        revision = self.path.split("/")[-2]
        self.commit = COMMITS.get(revision, revision)
        self.send_response(200)
        for name, value in (("X-Repo-Commit", self.commit), ("ETag", self.commit), ("Content-Length", 2**30)):
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        is_first = self.path not in self.server.seen
        self.server.seen.append(self.path)
        body = header_of(2**28 if COMMITS["large"] in self.path else 2**20)
        self.send_response(429 if is_first else 206)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


@pytest.mark.slow
def test_two_revisions_keep_their_own_sizes_and_a_busy_hub_is_asked_again(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    body = """
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file
        files = [hf_hub_download("some/model", "model.safetensors", revision=name) for name in ("large", "main")]
        kept = [load_file(file, device="cuda") for file in files]
        """
    with web_server({}, handler=BusyHub) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        code, found, errors = run(cli, write(tmp_path, body, head="import torch\n"))
    assert code == 0 and found["peak_allocated_bytes"] == 1028 * MIB, errors
