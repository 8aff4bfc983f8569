"""Nothing is uploaded to the Hugging Face Hub, or deleted from it."""

from types import SimpleNamespace
from typing import Any

from memplan.findings import Note
from memplan.virtual.patching import patch
from memplan.virtual.state import found

_WRITES = """
    create_repo create_commit create_branch create_tag upload_file upload_folder upload_large_folder delete_file
    delete_folder delete_repo preupload_lfs_files
"""


def install() -> None:
    for owner in ("huggingface_hub.hf_api", "huggingface_hub.hf_api:HfApi"):
        patch(owner, _WRITES, _skip_upload)


def _skip_upload(original: Any, *args: Any, **kwargs: Any) -> Any:
    found(Note.SAVE_SKIPPED(call=f"huggingface_hub.{original.__name__}"))
    repo_id = kwargs.get("repo_id") or next((arg for arg in args if isinstance(arg, str)), "")
    return SimpleNamespace(repo_id=repo_id, url="", commit_url="", oid="", pr_url=None)
