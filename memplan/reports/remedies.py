"""Each remedy in words: what it is, what it costs, and the lines of PyTorch that it takes."""

from dataclasses import replace

from memplan.advice.options import Advice, Change, Option
from memplan.findings import Note
from memplan.reports.sentences import counted
from memplan.reports.wording import sentences, worded

_DTYPES = {"fp16": "torch.float16", "bf16": "torch.bfloat16"}
_Words = tuple[str, str, str, str]
"""The title, the cost, the code and a warning."""


def worded_advice(advice: Advice) -> Advice:
    options = tuple(map(_worded, advice.options))
    return replace(advice, estimate=worded(advice.estimate), options=options, obstacle=sentences(advice.doubts))


def _worded(fix: Option) -> Option:
    changes = []
    for change in fix.changes:
        title, cost, code, warning = _DESCRIPTIONS[change.remedy](fix)
        changes.append(Change(change.remedy, title, cost, tuple(code.splitlines()), warning))
    return replace(fix, changes=tuple(changes), estimate=worded(fix.estimate))


def _expandable_segments(fix: Option) -> _Words:
    code = f'os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "{fix.fixed.workload.alloc_conf}"\n# before the first use of CUDA'
    return "expandable segments", "None to the training. It needs Linux and torch 2.1 or later.", code, ""


def _fused_optimizer(_: Option) -> _Words:
    code = "optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)"
    return "fused AdamW", "None: the same update, without its temporaries.", code, ""


def _channels_last(fix: Option) -> _Words:
    layout = "torch.channels_last" + ("_3d" if fix.traits.sample_rank == 4 else "")
    code = f"model = model.to(memory_format={layout})\ninputs = inputs.to(memory_format={layout})"
    return "channels-last", "Other convolution kernels: often faster in half precision, and slower in fp32.", code, ""


def _checkpointing(fix: Option) -> _Words:
    """The user must do it as the simulation did."""
    how = fix.estimate.grounds.find(Note.OWN_CHECKPOINTING, Note.BLOCKS_CHECKPOINTED)
    assert how is not None
    if how.kind is Note.OWN_CHECKPOINTING:
        code = f"model.{how['call']}"
    else:
        call = "x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)"
        code = f"# in place of x = block(x), for: {counted(how['blocks'])}\n{call}"
    warning = "Batch norm updates its running statistics twice a step." if fix.traits.has_batch_norm else ""
    return "checkpointing", "The same gradients, for a second forward pass: about a third more time.", code, warning


def _mixed_precision(fix: Option) -> _Words:
    workload = fix.fixed.workload
    autocast = f'with torch.autocast("cuda", dtype={_DTYPES[workload.precision]}):\n    '
    code = autocast + ("loss = criterion(model(inputs), targets)" if workload.is_training else "out = model(inputs)")
    if workload.is_training and workload.precision == "fp16":
        code = (
            f'scaler = torch.amp.GradScaler("cuda")  # once\n{code}\n'
            "scaler.scale(loss).backward()\nscaler.step(optimizer)\nscaler.update()"
        )
    if fix.estimate.grounds.find(Note.FSDP_CASTS):
        code = f"# in place of autocast, give fully_shard a MixedPrecisionPolicy for {workload.precision}"
    cost = "Rounding differs a little. On a card with tensor cores it is mostly faster."
    return f"mixed precision ({workload.precision})", cost, code, ""


def _half_weights(fix: Option) -> _Words:
    workload = fix.fixed.workload
    code = f"model = model.to({_DTYPES[workload.number_format]})  # and floating-point inputs; no autocast"
    warning = "Small updates are lost to rounding, so training can stall." if workload.is_training else ""
    return f"weights in {workload.number_format}", "Everything is kept and computed in 16 bits.", code, warning


def _sharding(fix: Option) -> _Words:
    fixed, before, after = fix.fixed, fix.asked.global_batch_size, fix.fixed.global_batch_size
    policy, option = "", ""
    if fix.estimate.grounds.find(Note.FSDP_CASTS):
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
        _batch_norm_warning(fix),
    ]
    cost = f"It takes {fixed.workload.gpus} of these cards, and traffic between them in every step."
    return f"sharding over {fixed.workload.gpus} GPUs", cost, code, " ".join(filter(None, warnings))


def _accumulation(fix: Option) -> _Words:
    count, batch_size = fix.fixed.workload.accumulate, fix.fixed.batch_size
    code = (
        f"optimizer.zero_grad()\nfor inputs, targets in itertools.islice(batches, {count}):  # of {batch_size} each\n"
        f"    (criterion(model(inputs), targets) / {count}).backward()\noptimizer.step()"
    )
    cost = f"A step still sees {fix.fixed.global_batch_size:,} samples. Small batches use the GPU less well."
    return f"gradient accumulation ({count} x {batch_size})", cost, code, _batch_norm_warning(fix)


def _batch_norm_warning(fix: Option) -> str:
    before, after = fix.asked.batch_size, fix.fixed.batch_size
    if not fix.traits.has_batch_norm or before == after:
        return ""
    return f"The model has batch norm, whose statistics will come from {after} samples, not {before}."


def _smaller_batch(fix: Option) -> _Words:
    code = f"loader = DataLoader(dataset, batch_size={fix.fixed.batch_size})"
    in_training = "The global batch shrinks, so the learning rate needs tuning again."
    cost = in_training if fix.fixed.workload.is_training else "The same outputs, in more batches."
    return f"batches of {fix.fixed.batch_size}", cost, code, _batch_norm_warning(fix)


def _lighter_optimizer(fix: Option) -> _Words:
    has_momentum = fix.fixed.workload.optimizer == "sgd"
    code = f"optimizer = torch.optim.SGD(model.parameters(), lr=lr{', momentum=0.9' if has_momentum else ''})"
    cost = "Another optimizer: the learning rate needs tuning again, and the result can be worse."
    return "SGD with momentum" if has_momentum else "SGD without momentum", cost, code, ""


def _lora(fix: Option) -> _Words:
    rank = fix.fixed.workload.lora_rank
    code = (
        f'config = peft.LoraConfig(r={rank}, target_modules="all-linear")\nmodel = peft.get_peft_model(model, config)'
    )
    return f"LoRA of rank {rank}", "Only adapters are trained, which suits fine-tuning and not pre-training.", code, ""


def _larger_card(fix: Option) -> _Words:
    title = f"the smallest card that would do: {fix.estimate.gpu}"
    return title, f"None to the training, but it takes another GPU ({fix.estimate.gpu_name}).", "", ""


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
