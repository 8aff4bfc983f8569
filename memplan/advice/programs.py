"""Advice on a program. What can be changed from outside is simulated. What needs an edit can only be named."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from memplan.advice.options import Advice, Change, Option, PeakTensors
from memplan.advice.scenarios import Scenario, Traits, larger_cards
from memplan.allocator import UNLIMITED, AllocatorSettings
from memplan.errors import BadInputError, CouldNotTellError
from memplan.questions.estimate import estimate_on
from memplan.questions.fit import fit_on
from memplan.records.results import Estimate
from memplan.records.trace import CodeLine, Phase, Role, Trace
from memplan.records.workload import Workload
from memplan.replay.replay import Replay
from memplan.tracing.traces import Traces
from memplan.verdict.trial import doubts_about, is_safe, replay_on

_MOST_GROUPS, _MOST_CARDS_TRIED = 8, 3
# Of the peak. A smaller part is not worth a change to the code.
_NOTABLE_SHARE = 0.2


def advise_program(asked: Scenario, found: Estimate, traces: Traces) -> Advice:
    target = asked.hardware.target_of(found.gpu)
    trace = traces.traced(target.card, asked.batch_size)
    replay = replay_on(target, trace, asked.workload)
    alive = replay.alive_at_peak(replay.run(UNLIMITED))
    advice = Advice(
        found, peak_tensors=_grouped(replay.trace, alive), unproven=tuple(map(Change, _edits(replay, alive)))
    )
    if doubts := doubts_about(trace, asked.workload):
        return replace(advice, doubts=doubts)
    trials = _Trials(asked, Traits.of(found, trace, [target.card]), traces)
    options = trials.with_expandable_segments(trace), trials.at_a_smaller_batch(), trials.on_a_larger_card(found, trace)
    return replace(advice, options=tuple(filter(None, options)))


class _Trials:
    def __init__(self, asked: Scenario, traits: Traits, traces: Traces) -> None:
        self._asked, self._traits, self._traces = asked, traits, traces

    def with_expandable_segments(self, trace: Trace) -> Option | None:
        """The program is run again only if a replay says that it is worth it. It may set options of its own."""
        command, target = self._asked.workload.command, self._asked.hardware.targets[0].running(trace.usage)
        replay = Replay(trace, target.card.architecture, AllocatorSettings(expandable_segments=True))
        if not command or callable(command.program) or self._traits.is_amd or not is_safe(replay, target):
            return None
        words = ["env", "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", *command.program]
        workload = Workload(replace(command, program=words, output="hidden"))
        return self._proven("expandable_segments", replace(self._asked, workload=workload), Traces(workload))

    def at_a_smaller_batch(self) -> Option | None:
        command = self._asked.workload.command
        size = fit_on(self._asked.hardware, self._traces, 1).batch_size if command and command.takes_batch else 0
        is_smaller = 0 < size < self._asked.batch_size
        return (
            self._proven("smaller_batch", replace(self._asked, batch_size=size), self._traces) if is_smaller else None
        )

    def on_a_larger_card(self, found: Estimate, trace: Trace) -> Option | None:
        def is_likely(scenario: Scenario) -> bool:
            target = scenario.hardware.targets[0].running(trace.usage)
            return is_safe(replay_on(target, trace, scenario.workload), target)

        scenarios = islice(filter(is_likely, larger_cards(self._asked, found, self._traits)), _MOST_CARDS_TRIED)
        return next(filter(None, (self._proven("larger_card", each, self._traces) for each in scenarios)), None)

    def _proven(self, remedy: str, fixed: Scenario, traces: Traces) -> Option | None:
        with suppress(BadInputError, CouldNotTellError):
            if (estimate := estimate_on(fixed.hardware, traces, fixed.batch_size)).fits:
                return Option((Change(remedy),), estimate, self._asked, fixed, self._traits)
        return None


def _grouped(trace: Trace, alive: dict[int, int]) -> tuple[PeakTensors, ...]:
    groups: dict[tuple[Role, CodeLine | None], list[int]] = defaultdict(list)
    for number in sorted(alive, key=alive.__getitem__, reverse=True):
        groups[trace.roles[number], next(reversed(trace.origins[number].lines), None)].append(number)
    tensors = (
        PeakTensors(sum(map(alive.__getitem__, numbers)), len(numbers), role, trace.origins[numbers[0]].tensor, line)
        for (role, line), numbers in groups.items()
    )
    return tuple(sorted(tensors, key=lambda group: -group.size_bytes)[:_MOST_GROUPS])


def _edits(replay: Replay, alive: dict[int, int]) -> Iterator[str]:
    """The remedies that go at a notable part of the peak."""
    trace, notable_bytes = replay.trace, _NOTABLE_SHARE * sum(alive.values())
    by_role = replay.bytes_by_role(replay.run(UNLIMITED))
    activations = [number for number in alive if trace.roles[number] is Role.ACTIVATIONS]
    in_fp32 = sum(alive[number] for number in activations if trace.origins[number].tensor.startswith("float32"))
    in_optimizer = sum(alive[number] for number in activations if trace.origins[number].phase is Phase.OPTIMIZER)
    trains, has_activations = (
        bool(trace.reach and trace.reach.optimizer_steps),
        by_role[Role.ACTIVATIONS] - in_optimizer > notable_bytes,
    )
    applies = {
        "release_tensors": any(growth.bytes_per_step * growth.steps_seen > notable_bytes for growth in trace.growths),
        "fused_optimizer": in_optimizer > notable_bytes / 2,
        "mixed_precision": in_fp32 - in_optimizer > max(notable_bytes, by_role[Role.ACTIVATIONS] / 2),
        "accumulation": trains and has_activations,
        "checkpointing": trains and has_activations,
        "no_grad": not trains and has_activations,
        "8bit_optimizer": by_role[Role.OPTIMIZER_STATE] > notable_bytes,
        "shorter_sequence": by_role[Role.KV_CACHE] > notable_bytes,
        "quantization": not trains and by_role[Role.PARAMETERS] > notable_bytes,
        "lora": trains and by_role[Role.OPTIMIZER_STATE] + by_role[Role.GRADIENTS] > 2 * notable_bytes,
    }
    return (remedy for remedy, is_worth_it in applies.items() if is_worth_it)
