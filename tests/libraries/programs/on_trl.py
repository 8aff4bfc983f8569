import tempfile

import small_llama
import trl
from datasets import Dataset
from peaks import for_each, measured
from peft import LoraConfig

PROMPT = "yes no " * 64
SETTINGS = {
    "output_dir": tempfile.mkdtemp(),
    "per_device_train_batch_size": 8,
    "max_steps": 2,
    "bf16": True,
    "save_strategy": "no",
    "report_to": "none",
}


def parts(padding_side="right", **row):
    return {
        "model": small_llama.load(),
        "train_dataset": Dataset.from_list([row] * 16),
        "processing_class": small_llama.tokenizer(padding_side=padding_side),
    }


@measured
def dpo():
    pair = parts(prompt=PROMPT, chosen="yes " * 128, rejected="no " * 100)
    trl.DPOTrainer(args=trl.DPOConfig(**SETTINGS), peft_config=LoraConfig(), **pair).train()


@measured
def grpo():
    trl.GRPOTrainer(
        reward_funcs=lambda completions, **_: [float(len(text) % 3) for text in completions],
        args=trl.GRPOConfig(num_generations=4, max_completion_length=96, **SETTINGS),
        **parts("left", prompt=PROMPT),
    ).train()


# Liger's patches stay, so it comes last.
@for_each("sft", plain={}, liger={"use_liger_kernel": True})
def _(**options):
    trl.SFTTrainer(args=trl.SFTConfig(**SETTINGS, **options), **parts(text=PROMPT * 4)).train()
