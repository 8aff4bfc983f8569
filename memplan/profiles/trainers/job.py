"""A job's settings, of which each library's reader takes those that it knows. What none takes stays unread."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from memplan.findings import Caution, Doubt, Finding, Note
from memplan.profiles.flags.parsed import ALL_GPUS, count_in, names_of, text_of
from memplan.profiles.flags.spellings import TRUTHS, Meaning, is_unresolved, meaning_of, squeeze
from memplan.profiles.invocation import Argument, BatchSettings, Invocation, Word
from memplan.profiles.trainers.model_config import ModelFacts, facts_of

_SHORTEST_SEQUENCE = 8
_SHORT_SEQUENCE = 128
_MOST_SHARDS = 64
_LIGER_MODELS = re.compile(r"llama|mistral|qwen[23]|gemma[23]?(_text)?|phi3")
_FUSED_ATTENTION = re.compile(r"auto|sdpa|fa[23]|xformers|.*flash.?att\w*")
_WEIGHTS = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16", "half": "fp16"}
# Each name with the optimizer that it is sized as, and whether it may keep less than that on the GPU.
_OPTIMIZERS = {
    r"adamw(torch|hf)?": ("adamw", False),
    r"adamw(torch|apex)fused|adamwbnb|adamw32bit": ("adamw-fused", False),
    r"adamw?(bnb|torch)?8bit": ("adamw-8bit", False),
    r"pagedadamw?8bit|adamw(torch)?4bit|(paged)?lion8bit": ("adamw-8bit", True),
    r"pagedadamw?(32bit)?|(paged)?lion(32bit)?": ("adamw-fused", True),
    r"adam": ("adam", False),
    r"adafactor": ("adafactor", False),
    r"rmsprop": ("rmsprop", False),
    r"sgd": ("sgd-plain", False),
}


class Job:
    def __init__(self, run: Invocation) -> None:
        self._run = run
        self.program = " ".join(
            [run.program, *(str(each) for each in run.arguments if not each.flag and "/" not in str(each))]
        ).lower()
        """With its subcommands."""
        self._left = {squeeze(argument.flag or str(argument)): argument for argument in run.arguments}
        self.settings: dict[str, Any] = dict(run.settings)
        self.findings: list[Finding] = list(run.findings)
        self.facts = ModelFacts()
        self._lighter: dict[str, tuple[Any, Finding]] = {}
        self._known = self.take_all(lambda flag: meaning_of(flag) in (Meaning.ALLOC_CONF, Meaning.NO_GPU))
        self._has_flags = any(argument.flag == "--model_name_or_path" for argument in run.arguments)
        self._batches: BatchSettings | None = None

    def take(self, *names: str) -> Argument | None:
        """The last of these that is set."""
        found = [self._left.pop(squeeze(name)) for name in names if squeeze(name) in self._left]
        return next((each for each in reversed(found) if text_of(each) not in ("none", "null")), None)

    def take_all(self, is_wanted: Callable[[str], object]) -> list[Argument]:
        return [self._left.pop(key) for key, each in list(self._left.items()) if is_wanted(each.flag or str(each))]

    def drop(self, pattern: str) -> list[Argument]:
        """Takes the settings whose names, in lower case and with underscores, match."""
        return self.take_all(lambda flag: re.fullmatch(pattern, flag.lstrip("-").lower().replace("-", "_")))

    def text(self, *names: str) -> str:
        return text_of(found) if (found := self.take(*names)) else ""

    def switch(self, *names: str, default: bool = False) -> bool:
        found = self.take(*names)
        if found and (text_of(found) or "1") not in TRUTHS:
            self.cannot_read(found)
        return TRUTHS.get(text_of(found) or "1", default) if found else default

    def count(self, *names: str) -> int | None:
        """The largest of these."""
        given = list(filter(None, map(self.take, names)))
        for argument in given:
            if count_in(argument) is None:
                self.cannot_read(argument)
        return max((count_in(argument) or 0 for argument in given), default=0) or None

    def share(self, name: str, default: float) -> float:
        found = self.take(name)
        try:
            return float(text_of(found)) if found else default
        except ValueError:
            self.cannot_read(found or Argument(name))
            return default

    def cannot_read(self, argument: Argument) -> None:
        self.findings.append(Doubt.UNREAD_VALUE(argument=str(argument)))

    def at_least(self, why: Finding, **settings: Any) -> None:
        """The least that some fields may be, where `settings` has them at their largest."""
        for field, value in settings.items():
            if field != "seq_len" or value < self._lighter.get(field, (value + 1,))[0]:
                self._lighter[field] = value, why

    def set_model(self, name: Word) -> None:
        """A folder is looked for from the current one, and then from the file's."""
        text = name.text.strip().removeprefix("hf:")
        beside = self._run.location.path.parent / text
        if not is_unresolved(text):
            text = f"hf:{beside if os.path.isdir(beside) and not os.path.isdir(text) else text}"  # noqa: PTH112
            self.facts = facts_of(text)
        self._known.append(Argument("--model", Word(text)))

    def has_config(self, folder: str) -> bool:
        return any(os.path.isfile(start / folder / "config.json") for start in (Path(), self._run.location.path.parent))  # noqa: PTH113

    def set_batches(self, batch: Argument, accumulate: Argument, validation: Argument | None) -> None:
        self._batches = BatchSettings(batch, accumulate, validation)
        self._known += [Argument("--per-gpu-batch-size", batch.value), Argument("--accumulate", accumulate.value)]
        self._known += [Argument("--val-batch-size", validation.value)] if validation else []

    def setting(self, name: str, default: int, *other_names: str) -> Argument:
        """Its value, under the name by which it would be added to the file or the launch line."""
        given = self.take(*other_names, name)
        takes_flags = bool(self._run.program) and (self._run.dialect in ("trainer", "axolotl") or self._has_flags)
        return Argument(f"--{name}" if takes_flags else name, given.value if given else Word(str(default)))

    def set_length(self, length: int | None, *, at_least: int = _SHORT_SEQUENCE) -> None:
        """With none, a sample may be as long as the model's context."""
        context = self.facts.context
        if length:
            self.settings["seq_len"] = min(length, context) if context and self.facts.has_position_table else length
            self.findings.append(Note.FULL_SEQUENCES(length=self.settings["seq_len"]))
        elif self.facts.takes_text and at_least < (context or at_least + 1):
            self.at_least(Caution.NO_SEQUENCE_LENGTH(), seq_len=at_least)

    def set_precision(self, autocast: str, weights: str) -> None:
        """`weights` is a dtype, `auto` for the checkpoint's own, or empty for either that or fp32."""
        own = _WEIGHTS.get(self.facts.dtype)
        half = own if weights == "auto" else _WEIGHTS.get(weights.removeprefix("torch."))
        self.settings["precision"] = f"{autocast or half}-true" if half else autocast or "fp32"
        if half and autocast:
            self.settings["autocast"] = True
        if weights in ("", "auto") and not half and (own or not self.facts.dtype):
            self.at_least(Caution.WEIGHTS_AS_FP32(), precision=f"{autocast or 'fp16'}-true")
        elif not half and weights not in ("", "auto", "float32", "fp32"):
            self.cannot_read(Argument("dtype", Word(weights)))

    def set_optimizer(self, given: Argument | None, default: str) -> None:
        name = squeeze(text_of(given).rpartition(".")[2]) if given else default
        sized_as, is_less = next(
            (found for names, found in _OPTIMIZERS.items() if re.fullmatch(names, name)), ("", False)
        )
        self.settings["optimizer"] = sized_as or "adamw"
        if given and not sized_as:
            self.cannot_read(given)
        elif given and is_less:
            self.at_least(Caution.SAVINGS_IGNORED(flags=(str(given),)), optimizer="sgd-plain")

    def set_lora(self, rank: int, targets: Iterable[str] | None, dropout: float) -> None:
        """No targets stand for every linear layer."""
        self.settings |= {"lora_rank": rank, "lora_targets": tuple(targets or ()) or None, "lora_dropout": dropout}

    def names(self, *keys: str) -> list[str] | None:
        """Of modules. Empty for all linear layers, or a pattern that may match any of them."""
        given = self.take(*keys)
        if given is None or given.value is None:
            return None
        names = re.findall(r"[^\s,\[\]'\"]+", given.value.text)
        if all(re.fullmatch(r"[\w.]+", name) for name in names) and names != ["all"]:
            return names
        if names not in (["all"], ["all-linear"]):
            self.at_least(Caution.SAVINGS_IGNORED(flags=(given.flag,)), seq_len=_SHORTEST_SEQUENCE)
        return []

    def read_attention(self, *names: str) -> None:
        """Fused kernels all need about what PyTorch's own does."""
        if (given := self.take(*names)) and not _FUSED_ATTENTION.fullmatch(text_of(given)):
            self.cannot_read(given)

    def set_liger(self, flag: str) -> None:
        if self._has_liger():
            self.settings["liger"] = True
        else:
            self.saves_activations([Argument(flag)])

    def saves_activations(self, arguments: list[Argument]) -> None:
        """Settings that can only lower what a batch needs. The job is sized without them."""
        if switched_on := _switched_on(arguments):
            self.at_least(Caution.SAVINGS_IGNORED(flags=names_of(switched_on)), seq_len=_SHORTEST_SEQUENCE)

    def saves_in_the_loss(self, name: str) -> None:
        """A chunked or fused loss, which needs no less than Liger's."""
        if self._has_liger():
            self.at_least(Caution.SAVINGS_IGNORED(flags=(name,)), liger=True)
        else:
            self.saves_activations([Argument(name)])

    def adds_memory(self, arguments: list[Argument]) -> None:
        if switched_on := _switched_on(arguments):
            self.findings.append(Doubt.ADDS_MEMORY(flags=names_of(switched_on)))

    def drop_if_off(self, pattern: str) -> None:
        self._left |= {squeeze(argument.flag): argument for argument in _switched_on(self.drop(pattern))}

    def shard(self, flag: str) -> None:
        """Among how many GPUs is known only from a launch line. FSDP needs no more than DDP."""
        is_sized = not (self.settings.get("quantize") or self.settings["optimizer"] == "adamw-8bit")
        if "gpus" in self.settings and is_sized:
            self.settings["strategy"] = "fsdp"
            self.findings.append(Note.SHARDS_BY_BLOCK())
            return
        self.settings = {"strategy": "ddp", "gpus": ALL_GPUS} | self.settings
        why = Caution.SAVINGS_IGNORED(flags=(flag,))
        self.at_least(why, strategy="fsdp", gpus=_MOST_SHARDS)

    def _has_liger(self) -> bool:
        return bool(_LIGER_MODELS.fullmatch(self.facts.model_type) and find_spec("liger_kernel"))

    def finished(self) -> Invocation:
        if not self._run.program and "gpus" not in self.settings:
            self.findings.append(Note.ONE_GPU())
        return replace(
            self._run,
            arguments=tuple(self._known),
            opaque_arguments=tuple(self._left.values()),
            settings=self.settings,
            findings=tuple(self.findings),
            lighter=self._lighter,
            batch_settings=self._batches,
        )


def _switched_on(arguments: list[Argument]) -> list[Argument]:
    return [argument for argument in arguments if TRUTHS.get(text_of(argument) or "1", True)]
