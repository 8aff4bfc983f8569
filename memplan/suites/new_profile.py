"""A baseline profile for some models, at batch sizes that are safe on every card given."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from memplan.cards.targets import CardChoice
from memplan.config.reader import Config
from memplan.errors import BadInputError
from memplan.files.text_file import TextFile
from memplan.profiles.editing.template import Template
from memplan.profiles.entries import Entry
from memplan.profiles.reader import read_profile
from memplan.records.results import Fit
from memplan.records.workload import Workload
from memplan.suites.batch_choice import Rounding, prepare_searches, safe_batch_size
from memplan.suites.survey import Question, Survey


class UnreadableTemplateError(Exception):
    """Its arguments are a model, and the findings that would keep `check` from judging its entry."""


@dataclass(frozen=True)
class NewEntry:
    name: str
    workload: Workload
    batch_size: int
    """0 if the entry is left out."""
    misses: tuple[Fit, ...] = ()
    """The answers on the cards that it does not fit."""


@dataclass(frozen=True)
class ProfileMaker:
    template: Template
    output: Path
    config: Config
    survey: Survey
    rounding: Rounding

    def make(self, workloads: Sequence[Workload], cards: Sequence[CardChoice]) -> tuple[list[NewEntry], bytes]:
        """Each entry is sized as `check` will read it, so whatever else the template says counts too."""
        drafts = {workload: self._draft(workload) for workload in workloads}
        questions = {
            workload: [
                Question(draft.workload, card.hardware(draft.workload), None, self.rounding.search_multiple)
                for card in cards
                if draft.workload
            ]
            for workload, draft in drafts.items()
        }
        prepare_searches([question for group in questions.values() for question in group], self.survey, self.rounding)
        made = {workload: self._sized(drafts[workload], questions[workload]) for workload in drafts}
        kept = [_values(workload, entry.batch_size) for workload, entry in made.items() if entry.batch_size]
        return list(made.values()), self.template.render(kept) if kept else b""

    def _draft(self, workload: Workload) -> Entry:
        text = self.template.render([_values(workload, 1)])
        entry, *others = read_profile(TextFile(self.output, text), self.config).entries
        if others:
            raise BadInputError("The template must make one entry, with no list or loop in it.")
        if entry.workload is None or entry.doubts:
            why = (entry.skip,) if entry.skip else entry.doubts
            raise UnreadableTemplateError(workload.name, why)
        if entry.workload.precision != workload.precision:
            raise BadInputError(
                f"The template's entry runs in {entry.workload.precision}, not {workload.precision}. "
                f"Put {{precision}} in it, or a flag like {{{workload.precision}:--amp}}."
            )
        return entry

    def _sized(self, draft: Entry, questions: list[Question]) -> NewEntry:
        batch_size = safe_batch_size(questions, self.survey, self.rounding) * draft.shares
        fits = [self.survey.fit(question, probed=True) for question in questions]
        return NewEntry(
            draft.run.name, questions[0].workload, batch_size, tuple(found for found in fits if not found.fits)
        )


def _values(workload: Workload, batch_size: int) -> dict[str, str]:
    return {
        "name": f"{workload.name.replace(':', '_')}_{workload.precision}",
        "model": workload.name,
        "batch": str(batch_size),
        "precision": workload.precision,
        "optimizer": workload.optimizer,
    }
