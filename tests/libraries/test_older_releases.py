"""A script's own environment, with torch 2.9 and transformers 4.57 and no memplan. `scripts/test-slow` makes it."""

import json
from pathlib import Path

import pytest

from gpu_catalog import MIB
from tests.support.scripts import write

PYTHON = Path(__file__).parents[2] / ".venv" / "older" / "bin" / "python"
pytestmark = pytest.mark.skipif(not PYTHON.exists(), reason="needs the older environment")

TRAINING = """
    import sys, transformers
    assert transformers.__version__.startswith("4.")
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
    tokens = torch.randint(1000, (8, 32))
    rows = [{"input_ids": row, "labels": row, "attention_mask": row > 10} for row in tokens]
    arguments = transformers.TrainingArguments("out", per_device_train_batch_size=2, report_to="none")
    transformers.Trainer(model, arguments, train_dataset=rows).train()
"""


def parameters_bytes(cli, folder, model):
    done = cli("run --json --gpu t4 --", PYTHON, write(folder, TRAINING, head="import torch\n"), model)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)["breakdown"]["parameters_bytes"]


def test_a_model_is_trained_by_its_name_with_no_download_of_its_weights(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    assert 0 <= parameters_bytes(cli, tmp_path, "distilbert/distilgpt2") - 4 * 81_912_576 < 16 * MIB
    assert sum(file.stat().st_size for file in (tmp_path / "hub").rglob("*") if file.is_file()) < MIB


def test_a_model_is_trained_from_a_folder_with_only_a_config(cli, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = {"model_type": "llama", "vocab_size": 32768, "tie_word_embeddings": True, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert 34 * MIB < parameters_bytes(cli, tmp_path, tmp_path) < 35 * MIB
