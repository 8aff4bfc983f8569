"""What the first release wrote, read and offered still works. Nothing in `data/schema-1` is ever regenerated."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest
import typer

from memplan.cli.profile import app

STORED = Path(__file__).parent / "data" / "schema-1"
INTERFACE = json.loads((STORED / "interface.json").read_text())
SMALL = "resnet18 --input-shape 3,32,32 --gpu t4"


@pytest.fixture(autouse=True)
def _with_the_stored_config_and_catalog(_same_on_every_machine, monkeypatch):
    monkeypatch.chdir(STORED)
    monkeypatch.setenv("GPU_CATALOG_FILE", "cards.toml")


def shape_of(value, path=""):
    """Each key that has a value, with its type."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in {f"{path}.{key}", *shape_of(item, f"{path}.{key}")}}
    if isinstance(value, list):
        return {f"{path}[]"}.union(*(shape_of(item, f"{path}[]") for item in value))
    return set() if value is None else {f"{path}: {type(value).__name__}"}


@pytest.mark.parametrize(
    "command",
    [
        f"estimate {SMALL} -b 8",
        f"fit {SMALL}",
        f"advise {SMALL} -b 40000 --top 1",
        f"matrix {SMALL} -b 8 --precision fp32",
        "explain oom.log",
        "check",
        "profile trim profile.json --dry-run",
    ],
)
def test_every_json_key_is_still_there(cli, command):
    name = command.removeprefix("profile ").split()[0]
    promised, today = json.loads((STORED / f"{name}.json").read_text()), json.loads(cli(f"{command} --json").stdout)
    assert shape_of(promised) - shape_of(today) == set()


def test_a_stored_config_catalog_and_baseline_open_whole(cli):
    done = cli("check --baseline check.json --max-growth 10% --json")
    before, after = (json.loads(text)["entries"] for text in ((STORED / "check.json").read_text(), done.stdout))
    assert done.returncode == 0
    for old, new in zip(before, after, strict=True):
        assert new["baseline_needed_bytes"] == old["needed_bytes"]
        assert all(new[key] == old[key] for key in ("name", "verdict", "batch_size", "gpu_mem"))
        assert (old["workload"] or {}).items() <= (new["workload"] or {}).items()
        assert new["gpu"] != "lab-card" or new["available_bytes"] == old["available_bytes"]


@pytest.mark.parametrize(("name", "flags"), INTERFACE["flags"].items(), ids=list(INTERFACE["flags"]))
def test_every_flag_is_still_taken_and_in_the_help(cli, name, flags):
    command = typer.main.get_command(app)
    for word in name.split():
        command = command.commands[word]
    taken = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    text = cli(f"{name} --help").stdout
    assert set(flags.split()) <= taken & set(text.replace(",", " ").split())
    assert "None" not in text and "<" not in text


@pytest.mark.parametrize(("name", "parameters"), INTERFACE["python"].items(), ids=list(INTERFACE["python"]))
def test_every_python_name_still_takes_its_arguments_in_their_order(name, parameters):
    found, promised = pkgutil.resolve_name(name), parameters.split()
    today = inspect.signature(found).parameters if promised else {}
    positional = [key for key, parameter in today.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    assert set(promised) <= set(today) and positional[: len(promised)] == promised[: len(positional)]
