"""A run, together with what the config says about it, becomes a workload and a batch size, or a reason why not."""

import re
from dataclasses import dataclass, replace

from memplan.config.reader import Description
from memplan.errors import BadInputError
from memplan.files.text_file import Spot
from memplan.findings import Doubt, Finding, Findings, Note, Reason, doubts_among
from memplan.profiles.flags import Meaning, is_risky, is_unresolved
from memplan.profiles.invocation import Invocation
from memplan.profiles.model_names import VISION_LIBRARIES, find_model
from memplan.profiles.parsed_flags import ParsedFlags, count_in, names_of, text_of
from memplan.records.command import PLACEHOLDER, Command
from memplan.records.counts import LARGEST_COUNT
from memplan.records.workload import Workload

_ARGS = "{args}"
_DEFAULT_CLASSES = {"classification": 1000, "segmentation": 21, "detection": 2, "video": 400}


@dataclass(frozen=True, kw_only=True)
class Entry:
    run: Invocation
    workload: Workload | None = None
    batch_size: int | None = None
    """As the file has it."""
    shares: int = 1
    """Among how many GPUs that batch is split."""
    batch_spots: tuple[Spot, ...] = ()
    is_declared: bool = False
    """The user named its model in the config, so a model that fails is bad input."""
    skip: Finding | None = None
    findings: Findings = ()

    @property
    def doubts(self) -> Findings:
        """Why the job may not be what `workload` says, or why there is none."""
        return doubts_among(self.findings)

    @property
    def label(self) -> str:
        return f"{self.run.name} [{self.run.variant}]" if self.run.variant else self.run.name

    def per_gpu(self, batch_size: int) -> int:
        return -(-batch_size // self.shares)


def interpret(run: Invocation, description: Description) -> Entry:
    """Raises BadInputError for a mistake in the file, as opposed to something that memplan does not know."""
    parsed = ParsedFlags(run, description.ignore_flags, description.batch_flag)
    entry = _with_batch(Entry(run=run), parsed, description)
    if skip := description.skip or run.skip or (None if parsed.uses_gpu else Reason.USES_NO_GPU()):
        return replace(entry, skip=skip)
    settings = {**parsed.settings, **description.settings}
    if isinstance(settings.get("model"), Command):
        return _as_command(entry, parsed, settings["model"])
    is_declared = "model" in settings
    findings = [*run.findings]
    if not is_declared:
        try:
            model, doubts = _model(parsed, run.library)
        except BadInputError as error:
            raise run.location.error(f"{run.name}: {error}") from None
        if model is None:
            return replace(entry, findings=(*run.findings, *doubts))
        settings["model"] = model
        findings += doubts
    findings += _batch_doubts(entry, parsed)
    by_field = *parsed.doubts.items(), *parsed.notes.items()
    findings += [finding for field, finding in by_field if field not in description.settings]
    # Someone who supplies the model has seen the flags that only it understands.
    if unread := [argument for argument in parsed.unread if not is_declared or is_risky(argument.flag)]:
        findings.append(Doubt.UNREAD_FLAGS(flags=names_of(unread)))
    if passed := [argument for argument in parsed.unread if argument not in unread]:
        findings.append(Note.FLAGS_OF_OWN_MODEL(flags=names_of(passed)))
    try:
        workload = Workload(**settings)
    except BadInputError as error:
        return replace(entry, findings=(*findings, Doubt.REFUSED(error=str(error))))
    shares = workload.gpus if description.global_batch else 1
    return replace(entry, workload=workload, shares=shares, is_declared=is_declared, findings=tuple(findings))


def _as_command(entry: Entry, parsed: ParsedFlags, declared: Command) -> Entry:
    """`{args}` in the config's command stands for the entry's own arguments."""
    batch_arguments, own_words = parsed.given(Meaning.BATCH_SIZE), []
    for argument in entry.run.arguments:
        value = PLACEHOLDER if argument in batch_arguments else argument.value and argument.value.text
        own_words += [word for word in (argument.flag, value) if word]
    words = declared.words(PLACEHOLDER)
    command = replace(declared, program=[part for word in words for part in (own_words if word == _ARGS else [word])])
    doubts = _batch_doubts(entry, parsed)[:1] if command.takes_batch and entry.batch_size is None else []
    if entry.batch_size and not command.takes_batch:
        doubts.append(Doubt.COMMAND_MISSES_BATCH())
    findings = Note.RUNS_COMMAND(command=str(command)), *doubts
    return replace(entry, workload=Workload(command), is_declared=True, findings=findings)


def _model(parsed: ParsedFlags, library: str) -> tuple[str | None, list[Finding]]:
    """The model, and any reason for doubt."""
    spellings = list(dict.fromkeys(value.text.strip() for _, value in parsed.given(Meaning.MODEL) if value))
    if not spellings:
        return None, [Doubt.NO_MODEL()]
    if len(spellings) > 1:
        return None, [Doubt.SEVERAL_MODELS(names=tuple(spellings))]
    if is_unresolved(spellings[0]):
        return None, [Doubt.MODEL_UNRESOLVED(name=spellings[0])]
    known = find_model(spellings[0], library)
    if known is None:
        return None, [Doubt.MODEL_UNKNOWN(name=spellings[0], libraries=(library,) if library else VISION_LIBRARIES)]
    for argument in parsed.given(Meaning.CLASSES):
        if not 0 < (count_in(argument) or 0) <= _DEFAULT_CLASSES.get(known.family, 0):
            return known.name, [Doubt.UNREAD_VALUE(argument=str(argument))]
    return known.name, []


def _with_batch(entry: Entry, parsed: ParsedFlags, description: Description) -> Entry:
    """The file's own batch size comes first, so that the config cannot hide a change to it."""
    given = parsed.given(Meaning.BATCH_SIZE)
    counts = [count_in(argument) or 0 for argument in given]
    if not given or not all(counts):
        return replace(entry, batch_size=description.batch_size)
    spots = given[0].value.spots() if len(given) == 1 and given[0].value else ()
    return replace(entry, batch_size=max(counts), batch_spots=spots)


def _batch_doubts(entry: Entry, parsed: ParsedFlags) -> list[Finding]:
    given = parsed.given(Meaning.BATCH_SIZE)
    for argument in given:
        is_computed = is_unresolved(text_of(argument)) or re.match(r"auto|.*\(", text_of(argument))
        if not is_computed and not 0 < (count_in(argument) or 0) <= LARGEST_COUNT:
            cause = f"{argument.flag} must be a whole number from 1 to {LARGEST_COUNT:,}, not {text_of(argument)!r}"
            raise entry.run.location.error(f"{entry.run.name}: {cause}")
    if entry.batch_size is None:
        return [Doubt.BATCH_SIZE_UNRESOLVED(argument=str(given[0])) if given else Doubt.NO_BATCH_SIZE()]
    return [
        Doubt.VALIDATION_BATCH(argument=str(argument))
        for argument in parsed.given(Meaning.VALIDATION_BATCH_SIZE)
        if not 0 < (count_in(argument) or 0) <= entry.batch_size
    ]
