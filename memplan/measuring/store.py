"""Keeps finished probes on disk, so that an interrupted run goes on from where it stopped."""

import json
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from memplan.cache.folder import cache_folder, digest, is_switched_off, write_entry
from memplan.cache.installation import releases
from memplan.cards.local_gpu import LocalGpu
from memplan.records.probe_request import ProbeRequest
from memplan.records.results import Probe, ProbeOutcome

FORMAT_VERSION = 1
_KEPT_FOR_S = 7 * 24 * 3600


class ProbeStore:
    """A probe is found again only for the same request, kind of GPU, libraries and factory file."""

    def __init__(self, *, fresh: bool = False) -> None:
        self._folder, self._fresh = cache_folder() / "probes", fresh or is_switched_off()
        self._releases = releases()
        self._written: set[Path] = set()
        self._of_user_code: set[Path] = set()
        self._is_complete = True
        self.reused = 0

    def get(self, gpu: LocalGpu, request: ProbeRequest) -> Probe | None:
        path = self._path(gpu, request)
        with suppress(OSError, ValueError, TypeError, KeyError):  # a damaged file is as good as none
            is_usable = path in self._written or not (self._fresh or _is_old(path))
            stored = json.loads(path.read_bytes())
            if is_usable and stored["format"] == FORMAT_VERSION:
                probe = Probe(**stored["probe"] | {"outcome": ProbeOutcome(stored["probe"]["outcome"])})
                self.reused += path not in self._written
                return probe
        return None

    def put(self, gpu: LocalGpu, request: ProbeRequest, probe: Probe) -> None:
        path = self._path(gpu, request)
        self._is_complete &= probe.is_conclusive
        if not probe.is_conclusive:
            with suppress(OSError):
                path.unlink()
        elif write_entry(path, json.dumps({"format": FORMAT_VERSION, "probe": asdict(probe)}).encode()):
            self._written.add(path)

    def finish(self) -> None:
        """The user's code can change in ways that no key shows, so its probes are kept only to resume a run."""
        with suppress(OSError):
            for path in self._folder.glob("*.json"):
                if _is_old(path) or (self._is_complete and path in self._of_user_code):
                    path.unlink()

    def _path(self, gpu: LocalGpu, request: ProbeRequest) -> Path:
        parts: list[object] = [gpu.name, gpu.architecture, request, self._releases]
        model = request.workload.model
        is_user_code = not isinstance(model, str) or ":" in model.removeprefix("timm:")
        if is_user_code:
            parts += [Path.cwd(), _definition(request.workload.name)]
        path = self._folder / f"{digest(*parts)}.json"
        if is_user_code:
            self._of_user_code.add(path)
        return path


def _is_old(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > _KEPT_FOR_S


def _definition(model: str) -> bytes:
    """The factory's file, or the config of a language model in a folder."""
    file = Path(model[3:], "config.json") if model.startswith("hf:") else Path(model.rpartition(":")[0])
    with suppress(OSError, ValueError):
        return file.read_bytes()
    return b""
