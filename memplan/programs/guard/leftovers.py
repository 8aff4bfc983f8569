"""After a run, takes out of the scratch folder what may stay. It only ever adds names that do not exist."""

import codecs
import json
import os
import re
import shutil
import stat
from contextlib import suppress

from memplan.programs.guard import layout

_WEIGHTS = re.compile(r"\.(pt|pth|ckpt|bin|safetensors|distcp|onnx|gguf|msgpack)(\.|$)")
_BINARY = re.compile(rf"{_WEIGHTS.pattern}|\.(np[yz]|pkl|pickle|joblib|h5|hdf5|tar|gz|bz2|xz|zip|db|sqlite3?|pdf)$")
_CHECKPOINT = re.compile(r"checkpoint|ckpt|^(best|last|latest|final)([-_]?model)?$", re.I)
_PRETRAINED = re.compile(r"\.(safetensors|distcp)$|^(pytorch|adapter)_model.*\.bin$")
# The text of a half-installed package, or git's references without their objects, would break what is there.
_INSTALLATIONS = {"site-packages", "dist-packages"}
_NEVER_ADDED_TO = {*_INSTALLATIONS, ".git", "conda-meta"}


class Leftovers:
    def __init__(self, folder: str, caches: list[str], *, keeps_files: bool, is_overlay: bool) -> None:
        self._caches, self._keeps_files = caches, keeps_files
        self._model_time, self._saved = layout.model_time(folder) or 0, set(map(int, layout.lines(folder, "saved")))
        self._own = set(layout.marked(folder, "own"))
        self._is_overlay = is_overlay
        self._moved: set[object] | None = None
        self.left: list[str] = []
        self.discarded: list[str] = []
        self.spared = [path for path in layout.marked(folder, "gone") if os.path.lexists(path)]

    def take(self, layers: list[tuple[str, str]]) -> None:
        """A first pass only finds what the program changed: under another name, that is still no new file."""
        for upper, real in layers:
            self._visit(upper, real, real)
        self._moved = {_signature(file) for path in self.spared for file in (path, *layout.files_in(path))}
        self.left = sorted(p for p in self._own if os.path.isfile(p) and not layout.is_within(p, self._caches))
        self.discarded = []
        for upper, real in layers:
            self._visit(upper, real, real)
        self.spared = sorted(set(self.spared))

    def _visit(self, upper: str, real: str, destination: str | None, *, is_checkpoint: bool = False) -> None:
        """`destination` is where the files of `real` are put, if anywhere."""
        with suppress(OSError):
            for entry in sorted(os.scandir(upper), key=lambda entry: entry.name):
                path, goal = os.path.join(real, entry.name), destination and os.path.join(destination, entry.name)
                if entry.is_dir(follow_symlinks=False):
                    self._take_folder(entry.path, path, goal, is_checkpoint)
                else:
                    self._take_file(entry.path, path, goal, is_checkpoint)

    def _take_folder(self, upper: str, path: str, goal: str | None, is_checkpoint: bool) -> None:
        if goal != path or not os.path.lexists(path) or path in self._own:
            is_checkpoint = is_checkpoint or _passes_for_a_checkpoint(upper)
        if goal == path and not os.path.lexists(path):
            # A new folder appears whole or not at all.
            draft, listed = _draft_beside(path), len(self.left)
            self._visit(upper, path, draft, is_checkpoint=is_checkpoint)
            with suppress(OSError):
                if not os.path.lexists(path):
                    os.chmod(draft, os.stat(upper).st_mode | stat.S_IRWXU)
                    return os.rename(draft, path)
            shutil.rmtree(draft, ignore_errors=True)
            self.discarded += self.left[listed:]
            del self.left[listed:]
            return None
        if goal == path and (os.path.islink(path) or not os.path.isdir(path) or not self._may_add_to(upper, path)):
            self.spared.append(path)
            goal = None
        return self._visit(upper, path, goal, is_checkpoint=is_checkpoint)

    def _may_add_to(self, upper: str, path: str) -> bool:
        """Not if the program made its own folder of this name, and believed it empty."""
        is_shared = layout.is_within(path, self._caches) or any(layout.is_within(c, [path]) for c in self._caches)
        if is_shared or not self._is_overlay or path.endswith("__pycache__"):
            return True
        with suppress(OSError):
            names = {name.rpartition(".")[2] for name in os.listxattr(upper)}
            return "origin" in names and not names & {"opaque", "redirect"}
        return False

    def _take_file(self, upper: str, path: str, goal: str | None, is_checkpoint: bool) -> None:
        status, parts = os.lstat(upper), set(path.split(os.sep))
        is_cached = layout.is_within(path, self._caches)
        is_listed = not is_cached and "__pycache__" not in parts
        if os.path.lexists(path):
            return self.spared.extend([path] * (is_listed and _signature(path) != _signature(upper)))
        if self._moved is None or not (stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)):
            return None
        if _signature(upper) in self._moved:
            stays = False
        elif status.st_size in self._saved and not os.path.islink(upper) and not _is_text(upper):
            stays, is_listed = False, True
        elif is_cached:
            stays = True
        elif "__pycache__" in parts:
            is_wanted = self._keeps_files or bool(parts & _INSTALLATIONS)
            stays = is_wanted and os.path.isdir(path.partition("__pycache__")[0])
        elif (
            not self._keeps_files
            or parts & _NEVER_ADDED_TO
            or layout.CHECKPOINT_POINTER.fullmatch(os.path.basename(path))
        ):
            stays = False
        else:
            stays = status.st_ctime < self._model_time or (not is_checkpoint and _is_text(upper))
        has_stayed = stays and goal is not None and _place(upper, goal)
        return (self.left if has_stayed else self.discarded).extend([path] * is_listed)


def tidy_after_python(folder: str) -> list[str]:
    """Returns the backups that had to be let through, since a file that the program read has really changed."""
    originals = [json.loads(line) for line in layout.lines(folder, "read")]
    lost_sizes = {size for path, size, modified in originals if _signature(path) != (size, modified)}
    upper, backups = os.path.join(folder, "layers", "python", "upper"), []
    saved, own = set(map(int, layout.lines(folder, "saved"))), layout.marked(folder, "own")
    for file in layout.files_in(upper) if lost_sizes else ():
        path, size = layout.unmirrored(upper, file), os.lstat(file).st_size
        may_be_a_backup = size in lost_sizes or not (size in saved or _WEIGHTS.search(os.path.basename(file)))
        if may_be_a_backup and _signature(path) != _signature(file):
            names = (path, *(f"{path}.memplan-{number}" for number in range(1, 1000)))
            goal = next(name for name in names if not os.path.lexists(name))
            if _place(file, goal):
                os.remove(file)
                backups.append(goal)
    caches = json.loads("".join(layout.lines(folder, "plan")))["caches"]
    for path in reversed(own):
        with suppress(OSError):
            if os.path.isdir(path):
                os.rmdir(path)  # an empty one could pass for a checkpoint or a data set
            elif layout.is_within(path, caches) and os.lstat(path).st_size in saved and not _is_text(path):
                os.remove(path)
    return backups


def _passes_for_a_checkpoint(upper: str) -> bool:
    name, files = os.path.basename(upper), [os.path.basename(file) for file in layout.files_in(upper)]
    lost_weights = _CHECKPOINT.search(name) and any(map(_BINARY.search, files))
    return bool(layout.NUMBERED_CHECKPOINT.search(name) or lost_weights or any(map(_PRETRAINED.search, _names(upper))))


def _names(folder: str) -> list[str]:
    return os.listdir(folder) if os.access(folder, os.R_OK) else []


def _is_text(file: str) -> bool:
    if os.path.islink(file) or _BINARY.search(os.path.basename(file)):
        return False
    with suppress(OSError, UnicodeDecodeError), open(file, "rb") as opened:
        start = opened.read(2**16)
        return bool(codecs.getincrementaldecoder("utf-8")().decode(start)) and b"\0" not in start
    return False


def _signature(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.lstat(path)
        return status.st_size, status.st_mtime_ns
    return None


def _draft_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".memplan-{os.urandom(6).hex()}")


def _place(file: str, goal: str) -> bool:
    """A link is made whole or not at all, and never over anything."""
    parent, draft = os.path.dirname(goal), _draft_beside(goal)
    try:
        if os.path.realpath(parent) != parent:
            return False
        os.makedirs(parent, exist_ok=True)
        if os.path.islink(file):
            os.symlink(os.readlink(file), goal)
            return True
        with suppress(OSError):
            os.link(file, goal)
            return True
        shutil.copy2(file, draft)
        try:
            os.link(draft, goal)
        except OSError:  # some file systems have no links
            os.close(os.open(goal, os.O_CREAT | os.O_EXCL))
            os.replace(draft, goal)
        return True
    except OSError:
        return False
    finally:
        with suppress(OSError):
            os.remove(draft)
