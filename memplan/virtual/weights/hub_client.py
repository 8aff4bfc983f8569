"""Two requests to the Hub, which huggingface_hub 0.x makes through requests and 1.x through httpx."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

# The Hub answers 429 to a busy CI runner, and its library then waits and asks again.
_WORTH_ANOTHER_TRY = (429, 500, 502, 503, 504)
_CHUNK_BYTES = 2**16


class Described(NamedTuple):
    is_cached: bool
    file_size: int = 0
    commit_hash: str = ""


@contextmanager
def streamed(url: str, headers: dict[str, str]) -> Iterator[tuple[int, Iterable[bytes]]]:
    """Yield the status and the body."""
    from huggingface_hub.utils import _http, hf_raise_for_status

    options: dict[str, Any] = {"headers": headers, "retry_on_status_codes": _WORTH_ANOTHER_TRY}
    if hasattr(_http, "http_stream_backoff"):
        with _http.http_stream_backoff("GET", url, follow_redirects=True, **options) as response:
            if response.status_code >= 400:
                response.read()
                hf_raise_for_status(response)
            yield response.status_code, response.iter_bytes()
        return
    older: Any = _http.http_backoff("GET", url, stream=True, **options)
    with older:
        hf_raise_for_status(older)
        yield older.status_code, older.iter_content(_CHUNK_BYTES)


def describe(download: Callable[..., Any], request: dict[str, Any]) -> Described:
    """Say what this download would fetch."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    if "dry_run" in request:
        planned = download(**{**request, "dry_run": True})
        return Described(planned.is_cached, planned.file_size, planned.commit_hash)
    repo_id = request["repo_id"]
    name = request["filename"]
    if request["local_files_only"]:
        return Described(is_cached=True)
    url = hf_hub_url(repo_id, name, revision=request["revision"], endpoint=request["endpoint"])
    try:
        remote = get_hf_file_metadata(url, headers=request["headers"], timeout=request["etag_timeout"])
    except OSError:  # the download itself then looks in the cache, or raises what the program expects
        return Described(is_cached=True)
    commit = remote.commit_hash or request["revision"]
    cached = Path(request["cache_dir"], f"models--{repo_id.replace('/', '--')}", "snapshots", commit, name)
    return Described(cached.is_file(), remote.size or 0, commit)
