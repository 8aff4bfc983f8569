"""Starts memplan in a process of the program, for whichever GPU it is to run on."""

from pathlib import Path

from memplan.programs import protocol
from memplan.programs.inside.ranks import leave_if_another_rank
from memplan.programs.inside.session import Session

sessions: list[Session] = []
"""The one of this process, once it has started."""


def start(folder: str) -> None:
    request = protocol.read_request(Path(folder))
    leave_if_another_rank(request.rank)
    if request.probe:
        from memplan.programs.inside.on_real_gpu import RealSession as Chosen
    else:
        from memplan.programs.inside.on_virtual_gpu import VirtualSession as Chosen  # type: ignore[assignment]
    sessions.append(Chosen(Path(folder), request))
    sessions[0].install()
