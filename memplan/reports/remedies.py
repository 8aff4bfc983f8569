"""Each remedy in words: what it is, what it costs, and the lines of PyTorch that it takes."""

from dataclasses import dataclass

from memplan.advice.plans import Plan, Traits
from memplan.records.results import Estimate

_DTYPES = {"fp16": "torch.float16", "bf16": "torch.bfloat16"}


@dataclass(frozen=True)
class Change:
    remedy: str
    title: str
    cost: str
    code: tuple[str, ...]
    warning: str = ""


@dataclass(frozen=True)
class Case:
    asked: Plan
    fixed: Plan
    traits: Traits
    estimate: Estimate
    """Of the fixed plan."""


def describe(remedy: str, case: Case) -> Change:
    title, cost, code, warning = _DESCRIPTIONS[remedy](case)
    return Change(remedy, title, cost, tuple(code.splitlines()), warning)


_Words = tuple[str, str, str, str]


def _note(case: Case, beginning: str) -> str:
    """The assumptions say how the simulation did a thing, and the user must do it the same way."""
    return next((note for note in case.estimate.assumptions if note.startswith(beginning)), "")


def _expandable_segments(case: Case) -> _Words:
    code = f'os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "{case.fixed.workload.alloc_conf}"\n# before the first use of CUDA'
    return "expandable segments", "None to the training. It needs Linux and torch 2.1 or later.", code, ""


def _fused_optimizer(_: Case) -> _Words:
    code = "optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)"
    return "fused AdamW", "None: the same update, without its temporaries.", code, ""


def _channels_last(case: Case) -> _Words:
    layout = "torch.channels_last" + ("_3d" if case.traits.sample_rank == 4 else "")
    code = f"model = model.to(memory_format={layout})\ninputs = inputs.to(memory_format={layout})"
    return "channels-last", "Other convolution kernels: often faster in half precision, and slower in fp32.", code, ""


def _checkpointing(case: Case) -> _Words:
    how = _note(case, "Checkpointing is")
    if "gradient_checkpointing_enable" in how:
        code = 'model.gradient_checkpointing_enable({"use_reentrant": False})'
    elif "set_grad_checkpointing" in how:
        code = "model.set_grad_checkpointing()"
    else:
        blocks = how.partition("around: ")[2].removesuffix(".")
        call = "x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)"
        code = f"# in place of x = block(x), for: {blocks}\n{call}"
    warning = "Batch norm updates its running statistics twice a step." if case.traits.has_batch_norm else ""
    return "checkpointing", "The same gradients, for a second forward pass: about a third more time.", code, warning


def _mixed_precision(case: Case) -> _Words:
    workload = case.fixed.workload
    autocast = f'with torch.autocast("cuda", dtype={_DTYPES[workload.precision]}):\n    '
    code = autocast + ("loss = criterion(model(inputs), targets)" if workload.is_training else "out = model(inputs)")
    if workload.is_training and workload.precision == "fp16":
        code = (
            f'scaler = torch.amp.GradScaler("cuda")  # once\n{code}\n'
            "scaler.scale(loss).backward()\nscaler.step(optimizer)\nscaler.update()"
        )
    if _note(case, "Mixed precision is FSDP's policy"):
        code = f"# in place of autocast, give fully_shard a MixedPrecisionPolicy for {workload.precision}"
    cost = "Rounding differs a little. On a card with tensor cores it is mostly faster."
    return f"mixed precision ({workload.precision})", cost, code, ""


def _half_weights(case: Case) -> _Words:
    workload = case.fixed.workload
    code = f"model = model.to({_DTYPES[workload.number_format]})  # and floating-point inputs; no autocast"
    warning = "Small updates are lost to rounding, so training can stall." if workload.is_training else ""
    return f"weights in {workload.number_format}", "Everything is kept and computed in 16 bits.", code, warning


def _sharding(case: Case) -> _Words:
    fixed, before, after = case.fixed, case.asked.global_batch_size, case.fixed.global_batch_size
    policy, option = "", ""
    if _note(case, "Mixed precision is FSDP's policy"):
        policy = f"policy = MixedPrecisionPolicy({_DTYPES[fixed.workload.precision]}, reduce_dtype=torch.float32)\n"
        option = ", mp_policy=policy"
    code = (
        f"# under torchrun: {fixed.workload.gpus} ranks, each with batches of {fixed.batch_size}\n"
        f'with torch.device("meta"):\n    model = build()\n{policy}'
        f"for part in [*blocks, model]:\n    torch.distributed.fsdp.fully_shard(part{option})\n"
        'model.to_empty(device="cuda")  # then load or initialise the weights'
    )
    warnings = [
        f"The global batch grows from {before:,} to {after:,}." if after != before else "",
        _batch_norm_warning(case),
    ]
    cost = f"It takes {fixed.workload.gpus} of these cards, and traffic between them in every step."
    return f"sharding over {fixed.workload.gpus} GPUs", cost, code, " ".join(filter(None, warnings))


def _accumulation(case: Case) -> _Words:
    count, batch_size = case.fixed.workload.accumulate, case.fixed.batch_size
    code = (
        f"optimizer.zero_grad()\nfor inputs, targets in itertools.islice(batches, {count}):  # of {batch_size} each\n"
        f"    (criterion(model(inputs), targets) / {count}).backward()\noptimizer.step()"
    )
    cost = f"A step still sees {case.fixed.global_batch_size:,} samples. Small batches use the GPU less well."
    return f"gradient accumulation ({count} x {batch_size})", cost, code, _batch_norm_warning(case)


def _batch_norm_warning(case: Case) -> str:
    before, after = case.asked.batch_size, case.fixed.batch_size
    if not case.traits.has_batch_norm or before == after:
        return ""
    return f"The model has batch norm, whose statistics will come from {after} samples, not {before}."


def _smaller_batch(case: Case) -> _Words:
    code = f"loader = DataLoader(dataset, batch_size={case.fixed.batch_size})"
    in_training = "The global batch shrinks, so the learning rate needs tuning again."
    cost = in_training if case.fixed.workload.is_training else "The same outputs, in more batches."
    return f"batches of {case.fixed.batch_size}", cost, code, _batch_norm_warning(case)


def _lighter_optimizer(case: Case) -> _Words:
    has_momentum = case.fixed.workload.optimizer == "sgd"
    code = f"optimizer = torch.optim.SGD(model.parameters(), lr=lr{', momentum=0.9' if has_momentum else ''})"
    cost = "Another optimizer: the learning rate needs tuning again, and the result can be worse."
    return "SGD with momentum" if has_momentum else "SGD without momentum", cost, code, ""


def _lora(case: Case) -> _Words:
    rank = case.fixed.workload.lora_rank
    code = (
        f'config = peft.LoraConfig(r={rank}, target_modules="all-linear")\nmodel = peft.get_peft_model(model, config)'
    )
    return f"LoRA of rank {rank}", "Only adapters are trained, which suits fine-tuning and not pre-training.", code, ""


def _larger_card(case: Case) -> _Words:
    title = f"the smallest card that would do: {case.estimate.gpu}"
    return title, f"None to the training, but it takes another GPU ({case.estimate.gpu_name}).", "", ""


_DESCRIPTIONS = {
    "expandable_segments": _expandable_segments,
    "fused_optimizer": _fused_optimizer,
    "channels_last": _channels_last,
    "checkpointing": _checkpointing,
    "mixed_precision": _mixed_precision,
    "half_weights": _half_weights,
    "sharding": _sharding,
    "accumulation": _accumulation,
    "smaller_batch": _smaller_batch,
    "lighter_optimizer": _lighter_optimizer,
    "lora": _lora,
    "larger_card": _larger_card,
}
