"""What the first release wrote, read and offered still works. Nothing in `data/schema-1` is ever regenerated."""

import dataclasses
import inspect
import json
import pkgutil
import sys
from functools import partial
from pathlib import Path

import pytest
import typer

import memplan
from gpu_catalog import GIB, CatalogError
from memplan.cli import app
from memplan.testing import assert_fits

STORED = Path(__file__).parent / "data" / "schema-1"
INTERFACE = json.loads((STORED / "interface.json").read_text())
# Read off the first release too, and never regenerated either.
DETAILS = json.loads(STORED.with_name("schema-1-details.json").read_text())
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
    assert (today["schema"], today.get("verdict")) == (promised["schema"], promised.get("verdict"))


def test_a_stored_config_catalog_and_baseline_open_whole(cli):
    done = cli("check --baseline check.json --max-growth 10% --json")
    before, after = (json.loads(text)["entries"] for text in ((STORED / "check.json").read_text(), done.stdout))
    assert done.returncode == 0
    for old, new in zip(before, after, strict=True):
        assert new["baseline_needed_bytes"] == old["needed_bytes"]
        assert all(new[key] == old[key] for key in ("name", "verdict", "batch_size", "gpu_mem"))
        assert (old["workload"] or {}).items() <= (new["workload"] or {}).items()
        assert new["gpu"] != "lab-card" or new["available_bytes"] == old["available_bytes"]


def parameters_of(name):
    command = typer.main.get_command(app)
    for word in name.split():
        command = command.commands[word]
    return {flag: parameter for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}


@pytest.mark.parametrize(("name", "flags"), INTERFACE["flags"].items(), ids=list(INTERFACE["flags"]))
def test_every_flag_is_still_taken_and_in_the_help(cli, name, flags):
    text = cli(f"{name} --help").stdout
    assert set(flags.split()) <= parameters_of(name).keys() & set(text.replace(",", " ").split())
    assert "None" not in text and "<" not in text


@pytest.mark.parametrize(("name", "parameters"), INTERFACE["python"].items(), ids=list(INTERFACE["python"]))
def test_every_python_name_still_takes_its_arguments_in_their_order(name, parameters):
    found, promised = pkgutil.resolve_name(name), parameters.split()
    today = inspect.signature(found).parameters if promised else {}
    positional = [key for key, parameter in today.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    assert set(promised) <= set(today) and positional[: len(promised)] == promised[: len(positional)]


@pytest.mark.parametrize("name", DETAILS["flag_defaults"])
def test_every_flag_keeps_its_default(name):
    promised, today = DETAILS["flag_defaults"][name], parameters_of(name)
    assert {flag: today[flag].default for flag in promised if not today[flag].required} == promised


@pytest.mark.parametrize("name", DETAILS["signatures"])
def test_every_argument_keeps_its_kind_and_default_and_no_new_one_is_required(name):
    promised, today = DETAILS["signatures"][name], inspect.signature(pkgutil.resolve_name(name)).parameters
    kinds = {key: parameter.kind.name.lower() for key, parameter in today.items()}
    defaults = {key: parameter.default for key, parameter in today.items() if parameter.default is not parameter.empty}
    described = {key: kinds[key] + (f" = {json.dumps(defaults[key])}" if key in defaults else "") for key in promised}
    assert described == promised
    assert [key for key in today.keys() - promised.keys() - defaults.keys() if not kinds[key].startswith("var_")] == []


@pytest.mark.parametrize("name", DETAILS["attributes"])
def test_every_class_keeps_its_attributes_and_methods(name):
    found = pkgutil.resolve_name(name)
    fields = [field.name for field in dataclasses.fields(found)] if dataclasses.is_dataclass(found) else []
    assert set(DETAILS["attributes"][name].split()) - {*dir(found), *fields} == set()


def test_constants_and_the_members_of_enums_keep_their_values():
    assert {name: pkgutil.resolve_name(name) for name in DETAILS["values"]} == DETAILS["values"]


def test_every_name_is_still_exported():
    names = [name.split(":") for name in INTERFACE["python"] if not name.startswith("memplan.testing")]
    assert [name for module, name in names if name not in pkgutil.resolve_name(module).__all__] == []


def test_bad_input_is_still_a_value_error():
    assert issubclass(memplan.BadInputError, ValueError) and issubclass(CatalogError, ValueError)


WORKLOAD = memplan.Workload("resnet18", input_shape=(3, 32, 32))
PROGRAM = [sys.executable, "-c", "import torch; torch.ones(8).cuda()"]


@pytest.mark.parametrize(
    "ask",
    [
        partial(memplan.fewest_gpus, memplan.Workload("alexnet", input_shape=(3, 64, 64)), 8),
        partial(memplan.run, PROGRAM),
        partial(assert_fits, WORKLOAD, batch_size=8),
        partial(assert_fits, PROGRAM),
    ],
    ids=["fewest_gpus", "run", "assert_fits-workload", "assert_fits-program"],
)
def test_the_options_of_estimate_are_still_passed_on(ask):
    """No signature shows these, since they go through `**options`."""
    options = {"margin": 0.25, "layers": True, "probe": False, "probe_timeout": 60, "on_progress": print}
    found = ask(gpu_mem="9GiB", reserve="1GiB", **options)
    assert (found.capacity_bytes, found.available_bytes, found.margin) == (9 * GIB, 8 * GIB, 0.25)
    assert found.layers or found.workload.command
    with pytest.raises(memplan.BadInputError, match="lots"):
        ask(gpu="t4", allocator_cap="lots")
