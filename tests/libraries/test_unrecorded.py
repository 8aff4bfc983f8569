"""What needs an outside library or the Hub, and has an answer that follows from shapes."""

import json
import sys

from gpu_catalog import MIB
from tests.support.scripts import run, write


def test_models_of_the_hub_are_sized_without_a_download_of_their_weights(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    body = """
        import timm, transformers
        text = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", device_map="cuda")
        images = timm.create_model("resnet18.a1_in1k", pretrained=True).cuda()
        kept = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    """
    code, found, _ = run(cli, write(tmp_path, body, head="import torch\n"))
    weights_bytes = 4 * (81_912_576 + 11_689_512)
    assert code == 0 and 0 <= found["peak_allocated_bytes"] - 2**30 - weights_bytes < 8 * MIB
    files = [file for file in (tmp_path / "hub").rglob("*") if file.is_file()]
    assert sum(file.stat().st_size for file in files) < MIB and not any(f.suffix == ".safetensors" for f in files)


def test_flash_attention_sums_the_gradient_of_its_queries_in_fp32(cli, tmp_path):
    body = """
        from flash_attn import flash_attn_func
        query = torch.ones(8, 2048, 16, 64, device="cuda", dtype=torch.half, requires_grad=True)
        flash_attn_func(query, query, query, causal=True).backward(query.detach())
    """
    code, found, _ = run(cli, write(tmp_path, body, head="import torch\n"), "--gpu a100-40gb")
    # The queries, the output, three gradients and the sums at twice the size, and two numbers for each row.
    assert code == 0 and found["peak_allocated_bytes"] // MIB == 7 * 32 + 2


def test_a_notebook_is_followed_under_nbconvert(cli, tmp_path):
    cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None, "id": "a"}
    cell["source"] = "%%time\nimport torch\nkept = torch.empty(2**35, dtype=torch.uint8, device='cuda')"
    notebook = tmp_path / "large.ipynb"
    notebook.write_text(json.dumps({"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}))
    done = cli("run --gpu t4 --", sys.executable, "-m", "nbconvert", "--execute", "--to=notebook", notebook)
    assert done.returncode == 1, done.stdout + done.stderr
