"""The `[slurm]` table of the config: where on the cluster each kind of card is found."""

import re
from pathlib import Path

from gpu_catalog import Card, CatalogError, load_catalog
from memplan.config.table import Table
from memplan.errors import BadInputError
from memplan.files.cache_folder import cache_folder

_DEFAULT_MAX_JOBS = 16
# The keys that become the sbatch option of the same name.
_OPTIONS = ("partition", "account", "qos", "constraint", "reservation", "gres", "mem", "cpus_per_task")
_DEFAULT_OPTIONS = {"mem": "16G"}


class SlurmSettings:
    def __init__(self, table: Table | None) -> None:
        if table is None or not table.table("cards").values:
            raise BadInputError(
                "--slurm needs to know where each card is. In memplan.toml, give each a table such as "
                '[slurm.cards.v100-16gb], with `partition = "gpu"` and `gpu_type = "v100"`.'
            )
        shared = _DEFAULT_OPTIONS | _options(table)
        self.options: dict[Card, dict[str, str]] = {}
        """For sbatch, by card."""
        for name, own in table.table("cards").subtables().items():
            try:
                card = load_catalog().find(name)
            except CatalogError as error:
                raise own.location().error(str(error)) from None
            self.options[card] = shared | _options(own)
            own.refuse_other_keys()
        named = table.text("folder")
        folder = table.source.path.parent / Path(named).expanduser() if named else cache_folder() / "slurm"
        self.folder = folder.absolute()
        """For the files of jobs. The nodes must see it."""
        self.max_jobs = table.count("max_jobs") or _DEFAULT_MAX_JOBS
        self.setup = table.texts("setup")
        self.python = table.text("python")
        table.refuse_other_keys()


def _options(table: Table) -> dict[str, str]:
    values = {key: value for key in ("gpu_type", *_OPTIONS) if (value := table.text(key))}
    for key, value in values.items():
        if not re.fullmatch(r"[!-~]+", value):
            raise table.error(key, f"it must be one word, not {value!r}")
    if gpu_type := values.pop("gpu_type", None):
        values.setdefault("gres", f"gpu:{gpu_type}:1")
    return values
