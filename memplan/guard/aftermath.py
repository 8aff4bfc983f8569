"""What the report says about a guarded run."""

import os

from memplan.findings import Doubt, Findings, Note
from memplan.guard import layout
from memplan.guard.leftovers import Leftovers
from memplan.guard.plan import told
from memplan.records.permissions import Permissions


def findings_of(folder: str, guard: str, permissions: Permissions, leftovers: Leftovers, directory: str) -> Findings:
    findings = [Note.PYTHON_GUARD() if guard == layout.PYTHON else Note.KERNEL_GUARD(how=guard)]
    if permissions.allow_network:
        findings.append(Note.NETWORK_OPEN())
    for kind, log in (
        (Doubt.GUARD_REFUSED, layout.REFUSED),
        (Doubt.UNANSWERED, layout.UNANSWERED),
        (Note.HELD_BACK, layout.HELD_BACK),
        (Note.UNREACHABLE, layout.UNREACHABLE),
    ):
        if entries := layout.logged(folder, log):
            findings.append(kind(what=tuple(entries)))
    ending = told(folder, "ending")
    for kind, paths in (
        (Note.FILES_LEFT, leftovers.kept),
        (Note.FILES_DISCARDED, leftovers.discarded),
        (Note.FILES_SPARED, leftovers.spared),
        (Note.FILES_READ_ONLY, told(folder, "ready").get("read_only")),
        (Note.BACKUPS_LEFT, ending.get("backups")),
    ):
        if paths:
            findings.append(kind(files=tuple(path.removeprefix(directory + os.sep) for path in paths)))
    if ending.get("was_thinned"):
        findings.append(Note.FILES_THINNED())
    return tuple(findings)
