"""Time the steps of a program on the virtual GPU: the first, one that is traced again, and one that is repeated.

python -m benchmarks.speed.repeats
"""

import statistics
import subprocess
import sys
import time

_TRACED, _WARM_UP, _REPEATED = 3, 12, 500
_MARK = "seconds:"


def _train(name: str) -> None:
    import torch
    import torchvision
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("cuda"):
        if name == "resnet101":
            model, batch = torchvision.models.resnet101(), torch.empty(32, 3, 224, 224)
        else:
            config = LlamaConfig(vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8, use_cache=False)
            model, batch = LlamaForCausalLM(config).bfloat16(), torch.zeros(1, 1024, dtype=torch.long)
    optimizer, seconds = torch.optim.AdamW(model.parameters()), []
    for _ in range(_WARM_UP + _REPEATED):
        began = time.process_time()
        loss = model(batch).sum() if name == "resnet101" else model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.process_time() - began)
    print(_MARK, seconds[0], statistics.median(seconds[1 : 1 + _TRACED]), statistics.median(seconds[_WARM_UP:]))


def main() -> None:
    for name in ("resnet101", "llama-8b"):
        command = [sys.executable, "-m", "memplan", "run", "--follow", "600", "--", sys.executable, __file__, name]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        first, traced, repeated = (1000 * float(word) for word in output.partition(_MARK)[2].split()[:3])
        print(
            f"{name}, in ms: first {first:.0f}, traced {traced:.0f}, repeated {repeated:.2f}, {traced / repeated:.0f}x"
        )


if __name__ == "__main__":
    _train(sys.argv[1]) if sys.argv[1:] else main()
