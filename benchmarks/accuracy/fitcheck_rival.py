"""memplan beside fitcheck on the LoRA and QLoRA runs, by the memory of the whole process. It needs `fitcheck-llm`.

python -m benchmarks.accuracy.fitcheck_rival
"""

from unittest.mock import patch

import fitcheck
from fitcheck.memory.lora import LORA_TARGETS_FULL
from tabulate import tabulate

import memplan
from benchmarks.accuracy.rows import Row, load_rows
from gpu_catalog import MIB


def _fitcheck_bytes(row: Row) -> float:
    """It reads configs from the Hub alone, so it is handed the file. Its flash attention is closest to what ran."""
    workload = row.workload
    with patch.multiple(
        "fitcheck.config_parser",
        hf_hub_download=lambda **_: workload.reference.name,
        _reported_param_count=lambda *_: None,
    ):
        model = fitcheck.fetch_model_config(row["model"])
    training = fitcheck.TrainingConfig(
        precision=workload.number_format,
        quantization=workload.quantize or "none",
        double_quant=workload.quantize == "nf4",
        batch_size=row["batch_size"],
        seq_len=workload.seq_len,
        lora_rank=workload.lora_rank,
        lora_targets=list(LORA_TARGETS_FULL),
        grad_checkpoint=workload.checkpointing,
        flash_attn=True,
    )
    return float(fitcheck.estimate(model, training, fitcheck.get_gpu("h100")).total_mib * MIB)


def main() -> None:
    lines = []
    for row in load_rows():
        if row.set == "llm" and row.workload.lora_rank and not row.workload.liger:  # which fitcheck has no setting for
            real_bytes = row["peak_reserved_bytes"] + row["outside_allocator_bytes"]
            ours = memplan.estimate(row.workload, row["batch_size"], row.gpu).total_bytes or 0
            lines.append([row.name, *(f"{size / real_bytes - 1:+.1%}" for size in (ours, _fitcheck_bytes(row)))])
    print(tabulate(lines, ["Run", "memplan", "fitcheck"], tablefmt="github"))


if __name__ == "__main__":
    main()
