"""The sentences that take more than a template, since their words depend on a finding's figures."""

from gpu_catalog import MIB, format_bytes
from memplan.findings import Finding, Note

FURTHER = "--follow SECONDS goes further."
EVERY_TURN = "--exhaustive runs every turn."
_NOT_LEFT_OUT = {
    "none": "It had no loop whose turns could be left out at {where}",
    "python": "Turns can be left out only in CPython 3.11 to 3.14, so it got no further than {where}",
    "moves": "Its turns differ at {where}, which hangs on `{subject}`",
    "changes": "The turns of the loop at {where} leave `{subject}` different each time",
    "varies": "The turns of the loop at {where} differ for a reason that memplan cannot see",
    "far": "The condition on `{subject}` at {where} may go the other way in a turn that is too far ahead",
    "lost": "What happens at {where} hangs on `{subject}`, which changes in a way that memplan cannot work out",
    "hidden": "What happens at {where} hangs on {subject}, which memplan cannot see into",
    "data": "A size at {where} hangs on the contents of the data",
    "sweep": "The number at {where} has more values than there was time to try",
    "statistic": "What happens at {where} hangs on the allocator's figures",
    "draw": "A size at {where} hangs on a random draw",
    "batches": "The batches at {where} vary in size, and are made on the GPU",
    "collects": "The loop at {where} keeps memory that is not in a plain list",
    "endless": "The loop at {where} is ended by a library, for a reason that memplan cannot foresee",
    "error": "memplan could not follow the turn at {where} ({subject})",
}
AROUND_THE_GUARD = "It can do that in its temporary folder ($TMPDIR), or behind the weaker --guard python."
NETWORK = "--allow-network lets it through, for real."
_BEHIND_GUARD = {
    "file": ("the guard refused {}", AROUND_THE_GUARD),
    "network": ("the guard held back {}", NETWORK),
    "server": ("{} could not be reached", ""),
}
_UNCONFIRMED_BECAUSE = {
    "precision": "the local {gpu} does not support {detail}",
    "size": "{subject} is bigger than the local {gpu} ({detail})",
    "hopeless": "it is too far from fitting to be worth a probe",
    "gpu": "{gpu} is here, but {detail}",
    "probe": "the probe of batch {subject} {detail}",
}
# None of these needs a CUDA compiler.
_INSTALLED_BY = {
    **dict.fromkeys(("accelerate", "datasets", "peft", "transformers", "trl"), "pip install 'memplan[hf]'"),
    "bitsandbytes": "pip install bitsandbytes",
    "deepspeed": "DS_BUILD_OPS=0 pip install deepspeed",
    "flash_attn": "FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE "
    "pip install --no-build-isolation flash-attn",
    "liger_kernel": "pip install liger-kernel",
    "torchao": "pip install torchao",
}
_EXTENTS = {
    "train": (
        "{steps} training steps",
        " It leaves out evaluation, gradient clipping, averaged weights and prefetched batches; `run` counts them.",
    ),
    "infer": ("inference under no_grad", " It leaves out outputs that are kept; `run` counts them."),
    "generate": ("greedy generation in transformers", " It leaves out beams and sampling; `run` counts them."),
    "recipe": ("{steps} training steps, its evaluation and a save", " It leaves out predictions that are kept."),
    "program": ("the program as it is written", ""),
}
_RISKS = {
    "any": "any job",
    "cudnn": "cuDNN's choice of plans",
    "cudnn_benchmark": "the plans that cuDNN's benchmark finds fastest",
    "near_architecture": "kernels measured on a neighbouring architecture",
    "far_architecture": "kernels measured on another architecture",
    "amd": "AMD's kernels, which were not measured",
    "capacity": "a capacity that is only assumed",
    "compiled": "what the compiler fuses",
    "invented": "branches on invented values",
    "reshuffled": "larger batches that another shuffle could make",
}


def counted(kinds: tuple[tuple[str, int], ...]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in kinds)


def failed_behind_guard(found: Finding) -> str:
    cause, remedy = _BEHIND_GUARD[found["cause"]]
    error = found["error"].rstrip(".")
    return f"It failed after {cause.format(found['what'][-1])}, which may be why: {error}. {remedy}".strip()


def stopped(found: Finding) -> str:
    why = _NOT_LEFT_OUT[found["cause"]].format(where=found.where, subject=found["subject"])
    return f"It was stopped before its end. {why}. {FURTHER} {EVERY_TURN}"


def fails_if_taken(found: Finding) -> str:
    branch = f"one way at `{found['code']}` ({found.where}), which" if found["code"] else "a branch that"
    return (
        f"It runs out of memory if it takes {branch} hangs on its data, on the clock or on chance. "
        "memplan cannot tell whether it does: fix the outcome for the check."
    )


def _growth(size_bytes: int) -> str:
    return format_bytes(size_bytes) if size_bytes >= MIB else f"{size_bytes:,} bytes"


def step_grows(found: Finding) -> str:
    growth = _growth(found["step_bytes"])
    return f"Memory grows by {growth} with every step, so a long run would fail. Is a tensor being kept?"


def leak(found: Finding) -> str:
    growth = _growth(found["step_bytes"])
    fact = f"Memory grows by {growth} with {_steps_of_leak(found)}: tensors made at {found.where} are kept."
    if found.kind is Note.LEAK:
        return fact
    return f"{fact} Keep .item() or .cpu() of them (in a Trainer, set eval_accumulation_steps)."


def _steps_of_leak(found: Finding) -> str:
    planned = found["steps_planned"]
    oom_step = found["oom_step"]
    if planned and not 0 < oom_step <= planned:
        return f"each of {planned:,} steps"
    if not oom_step:
        return "every step"
    of_planned = f" of {planned:,}" if planned else ""
    return f"every step, and would run out at about step {oom_step:,}{of_planned}"


def unconfirmed(found: Finding) -> str:
    why = _UNCONFIRMED_BECAUSE[found["cause"]].format(**dict(found.figures))
    return f"The answer is unconfirmed: {why.rstrip('.')}."


def margin(found: Finding) -> str:
    shares = ", ".join(f"{share:.1%} for {_RISKS[risk]}" for risk, share in found["shares"])
    context = ", and room for a larger CUDA context" if found["for_context"] else ""
    return f"The safety margin holds back {shares}{context}."


def extent(found: Finding) -> str:
    run, left_out = _EXTENTS[found["mode"]]
    alone = ", with no other process on the card" if found["is_alone"] else ""
    return f"The job is {run.format(steps=found['steps'])}{alone}.{left_out}"


def nccl(found: Finding) -> str:
    evidence = "assumed: only one rank alone was measured" if found["ranks"] > 1 else "measured on one H100"
    return f"The CUDA context includes {format_bytes(found['size_bytes'])} for NCCL ({evidence})."


def cudnn_benchmark(found: Finding) -> str:
    bound = format_bytes(found["bound_bytes"]) if found["bound_bytes"] else "all of the card"
    return (
        f"With cudnn.benchmark, PyTorch's own peak can reach {bound} while cuDNN tries its plans for a new shape. "
        "It skips those that do not fit, so the peaks here leave the trials out."
    )


def missing_data(found: Finding) -> str:
    advice = "" if found["is_faked"] else "--fake-data stands in for ImageFolder and torchvision's downloadable sets. "
    return f"Data is missing: {found['error']}. {advice}For other data, give the script a few samples of the real size."


def library_missing(found: Finding) -> str:
    name = found["name"]
    sentence = f"It needs {name}, which is not installed."
    if name in _INSTALLED_BY:
        return f"{sentence} Run: {_INSTALLED_BY[name]}"
    return sentence


def blocks_checkpointed(found: Finding) -> str:
    return f"Checkpointing is torch.utils.checkpoint, not reentrant, around: {counted(found['blocks'])}."


def sharded(found: Finding) -> str:
    blocks = f"{counted(found['blocks'])}, and " if found["blocks"] else ""
    return f"fully_shard wraps {blocks}the whole model, built on the meta device."


def own_limit(found: Finding) -> str:
    opening = "The limit is the job's own, not the card's"
    if found["error"]:
        return f"{opening}: past {found['limit']:,} it fails. {found['error']}"
    return f"{opening}: its context allows {found['find']} {found['limit']:,}."


def skipped(found: Finding) -> str:
    return found["remark"] or "The config skips it."
