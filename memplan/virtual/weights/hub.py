"""Downloads from the Hugging Face Hub get a checkpoint's header in place of its weights. It does not import torch."""

import json
import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from memplan.guard import layout
from memplan.guard.python.files import path_for
from memplan.patching import patch
from memplan.virtual.weights import headers
from memplan.virtual.weights.headers import LENGTH_BYTES, METADATA, Header
from memplan.virtual.weights.hub_client import describe, streamed

# Formats with no header. They are fetched only if the program itself goes on to open one.
_WITHOUT_HEADER = re.compile(r"\.(bin|pt|pth|ckpt|h5|msgpack|ot|tflite|mlmodel|onnx|onnx_data)$")
_SMALLEST_SKIPPED_BYTES = 2**22
# Tables of positions and the settings of quantised layers steer a model, so their values are fetched.
_LARGEST_SETTING_BYTES = 2**13
_FIRST_READ_BYTES = 2**16

postponed: dict[str, Callable[[], str]] = {}
"""For each empty stand-in, how to download the file after all."""
elsewhere: dict[Path, str] = {}
"""The stand-in for each file that the program asked to have in a folder of its own."""
skips_any_format: list[bool] = []
"""Not empty while a whole repository is fetched, or a model that its config alone describes."""


@cache
def install() -> None:
    patch("huggingface_hub.file_download", "_hf_hub_download_to_cache_dir _hf_hub_download_to_local_dir", _download)
    patch("huggingface_hub.file_download", "try_to_load_from_cache", _look_up)
    patch("huggingface_hub._snapshot_download", "snapshot_download", _snapshot)


def read_range(url: str, start: int, count: int, credentials: dict[str, str] | None = None) -> bytes:
    from huggingface_hub.utils import build_hf_headers

    wanted = {**(credentials or build_hf_headers()), "Range": f"bytes={start}-{start + count - 1}"}
    with streamed(url, wanted) as (status, chunks):
        skipped = 0 if status == 206 else start  # a mirror may send the whole file
        data = bytearray()
        for chunk in chunks:
            data += chunk
            if len(data) >= skipped + count:
                break
    return bytes(data[skipped : skipped + count])


def _folder_for(repo_id: str, revision: str | None) -> Path:
    """Two revisions of one repository can be models of different sizes."""
    return headers.stand_ins() / repo_id.replace("/", "--") / quote(revision or "main", safe="")


def _download(original: Callable[..., Any], **request: Any) -> Any:
    name = request["filename"]
    has_header = name.endswith(".safetensors")
    is_skipped = has_header or (skips_any_format and _WITHOUT_HEADER.search(name))
    if not is_skipped or request["repo_type"] != "model" or request.get("dry_run"):
        return _where_it_is(original(**request))
    described = describe(original, request)
    if described.is_cached or (not has_header and described.file_size < _SMALLEST_SKIPPED_BYTES):
        return _where_it_is(original(**{**request, "force_download": False}))
    stand_in = _folder_of_commit(request["repo_id"], request["revision"], described.commit_hash) / name
    if has_header:
        from huggingface_hub import hf_hub_url

        url = hf_hub_url(request["repo_id"], name, revision=described.commit_hash, endpoint=request["endpoint"])
        headers.write_header(stand_in, _remote_header(url, request["headers"]))
    else:
        stand_in.parent.mkdir(parents=True, exist_ok=True)
        stand_in.touch()
        postponed[str(stand_in)] = partial(original, **request)
    if request.get("local_dir"):
        elsewhere[Path(request["local_dir"], name).resolve()] = str(stand_in)
        _note_incomplete(request["local_dir"])
    return str(stand_in)


def _folder_of_commit(repo_id: str, revision: str, commit: str) -> Path:
    """The program may ask for it again by the name of its branch."""
    folder = _folder_for(repo_id, commit)
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        _folder_for(repo_id, revision).symlink_to(folder)
    return folder


def _where_it_is(downloaded: Any) -> Any:
    """Native code, such as a tokenizer's, opens the file next. Python's guard cannot redirect that."""
    return path_for(downloaded) if isinstance(downloaded, str) else downloaded


def _note_incomplete(folder: str | Path) -> None:
    """A real run could take the folder for a finished download, so none of it may stay."""
    layout.log_if_guarded(layout.INCOMPLETE, os.path.realpath(folder))


def _remote_header(url: str, credentials: dict[str, str]) -> Header:
    read = partial(read_range, url, credentials=credentials)
    start = read(0, _FIRST_READ_BYTES)
    end = LENGTH_BYTES + headers.header_length(start)
    header = json.loads((start if end <= len(start) else read(0, end))[LENGTH_BYTES:end])
    header[METADATA] = {**(header.get(METADATA) or {}), "memplan_url": url, "memplan_start": str(end)}

    def fetch(entry: Header) -> None:
        entry["bytes"] = read(end + entry["data_offsets"][0], headers.size_bytes(entry)).hex()

    entries = headers.entries(header).values()
    with ThreadPoolExecutor() as pool:
        settings = (
            e for e in entries if not headers.is_float(e) and 0 < headers.size_bytes(e) <= _LARGEST_SETTING_BYTES
        )
        list(pool.map(fetch, settings))
    return header


def _look_up(original: Callable[..., Any], repo_id: str, filename: str, *args: Any, **kwargs: Any) -> Any:
    cached = original(repo_id, filename, *args, **kwargs)
    stand_in = _folder_for(str(repo_id), args[1] if len(args) > 1 else kwargs.get("revision")) / filename
    return str(stand_in.resolve()) if cached is None and stand_in.is_file() else _where_it_is(cached)


def _snapshot(original: Callable[..., Any], repo_id: str, *args: Any, **kwargs: Any) -> Any:
    """The program gets a folder of links to the small files, with the stand-ins among them."""
    skips_any_format.append(True)
    try:
        folder = original(repo_id, *args, **kwargs)
    finally:
        skips_any_format.pop()
    if not isinstance(folder, str) or kwargs.get("local_dir"):
        return folder
    mirror = _folder_for(repo_id, Path(folder).name)
    if not mirror.is_dir():
        return folder
    _note_incomplete(folder)
    for file in filter(Path.is_file, Path(folder).rglob("*")):
        link = mirror / file.relative_to(folder)
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(path_for(file))
    return str(mirror)


def stand_in_for(path: Any) -> Any:
    return elsewhere.get(Path(path).resolve(), path) if elsewhere and isinstance(path, str | Path) else path


def gated_repository(error: BaseException | None) -> str | None:
    """The address that was refused, if that is what caused this error."""
    errors = sys.modules.get("huggingface_hub.errors")
    while errors and error is not None:
        if isinstance(error, errors.GatedRepoError):
            return str(error.response.request.url)
        error = error.__cause__ or error.__context__
    return None
