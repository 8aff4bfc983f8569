"""What needs an outside library or the Hub, and has an answer that follows from shapes."""

import json
import sys

from gpu_catalog import MIB
from tests.support.scripts import run, said, write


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


def test_a_model_is_loaded_from_a_config_alone_and_generates_to_its_full_length(cli, tmp_path):
    body = """
        model = transformers.AutoModelForCausalLM.from_pretrained("tests/data/configs/llama", device_map="cuda")
        tokens = model.generate(torch.ones(512, 8, dtype=torch.long, device="cuda"), max_new_tokens=20_000)
        assert tokens.shape == (512, 20_008)
    """
    code, found, _ = run(cli, write(tmp_path, body, head="import torch, transformers\n"))
    cache_bytes = 512 * 20_007 * 2 * 2 * 128 * 4
    assert code == 1 and found["peak_allocated_bytes"] > cache_bytes and "come from its config" in said(found)


def test_a_trainer_evaluates_and_neither_writes_nor_rotates_checkpoints(cli, tmp_path):
    (tmp_path / "out" / "checkpoint-1").mkdir(parents=True)
    (tmp_path / "out" / "checkpoint-1" / "model.safetensors").write_text("real")
    script = write(
        tmp_path,
        f"""
        import torch
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        data = [dict(input_ids=row, labels=row) for row in torch.randint(100, (4000, 32))]
        arguments = TrainingArguments(
            {str(tmp_path / "out")!r}, max_steps=20_000, save_steps=2, save_total_limit=1, eval_strategy="steps",
            eval_steps=5000, prediction_loss_only=True, report_to=[],
        )
        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=96, vocab_size=100))
        trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        trainer.train()
        trainer.save_model()
        assert model.generate(data[0]["input_ids"][None].cuda(), max_new_tokens=3, eos_token_id=1).shape == (1, 35)
        """,
        head="",
    )
    code, found, _ = run(cli, script, "--gpu a10 --follow 10")
    assert (code, found["reach"]["stopped_at"], found["reach"]["shortened"]) == (0, None, True)
    assert found["reach"]["evaluation_batches"] > 0
    assert [path.read_text() for path in (tmp_path / "out").rglob("*") if path.is_file()] == ["real"]
