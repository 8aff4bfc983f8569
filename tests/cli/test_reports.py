"""Each report is the answer, its cause and the next command."""

import json
import re
import shlex
import shutil

import pytest

from memplan.cards.targets import CardChoice
from memplan.cli import app
from memplan.cli.bare_names import spelled_out
from memplan.records.command import Command
from memplan.records.workload import Workload
from memplan.reports.text.commands import advise_hint_for_script

LLAMA = "tests/data/configs/llama"


def flowing(text):
    return " ".join(text.replace("\\\n", "").split())


def test_the_usual_report_is_short_and_the_others_say_less_or_all(cli):
    question = "fit resnet18 --gpu-mem 16GB --fp16"
    usual, quiet, verbose, found = (cli(f"{question} {flag}").stdout for flag in ("", "--quiet", "--verbose", "--json"))
    [result] = json.loads(found)["results"]
    assert quiet.startswith(f"Use batch size {result['batch_size']} on 16GB (t4).") and quiet.count("\n") == 1
    assert usual.startswith(quiet) and len(usual.splitlines()) <= 12
    assert all(note in flowing(verbose) and note not in flowing(usual) for note in result["assumptions"])
    assert cli(question).stdout == usual


def test_an_assumption_is_shown_only_where_it_could_change_the_answer(cli):
    question = f"estimate {LLAMA} --mode infer --seq-len 16 --gpu t4 -b"
    assert "no key-value cache" in flowing(cli(question, 1).stdout)
    assert "no key-value cache" not in flowing(cli(question, 10**6).stdout)


def test_quiet_is_one_line_whatever_the_answer(cli, tmp_path):
    (tmp_path / "memplan.toml").write_text('[workloads.job]\nmodel = "resnet18"\nbatch_size = 4096\n')
    (tmp_path / "log").write_text("RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB\n")
    starts = {
        "estimate resnet18 -b 4096 --gpu t4": "DOES NOT FIT on t4",
        f"check {tmp_path}/memplan.toml --gpu t4": "Failed: 1 oom",
        f"explain {tmp_path}/log": "",
        "which resnet18 -b 8": "",
        "advise resnet18 -b 1024 --gpu t4 --top 1": "",
    }
    for command, start in starts.items():
        said = cli(f"{command} --quiet").stdout
        assert said.startswith(start) and said.count("\n") == 1 and len(said) > 12, command


def llama_with_context(folder, tokens):
    config = json.loads((shutil.copytree(LLAMA, folder) / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": tokens}))
    return folder


def test_a_default_length_that_decides_comes_first_with_the_longest_that_fits(cli, tmp_path):
    llama_with_context(tmp_path / "long", 2**20)
    done = cli(f"fit {tmp_path}/long --gpu t4")
    assert done.returncode == 1 and flowing(done.stdout).startswith("DOES NOT FIT on t4. The default length decides")
    suggested = shlex.split(flowing(done.stdout).rpartition("memplan ")[2])
    assert "--seq-len" in suggested and cli(*suggested).returncode == 0
    done = cli(f"estimate {tmp_path}/long -b 1000000 --gpu t4")
    assert done.returncode == 1 and "a shorter one would not help" in flowing(done.stdout)


@pytest.mark.slow
def test_in_generation_the_default_length_is_that_of_the_new_tokens(cli, tmp_path):
    model = llama_with_context(tmp_path / "long", 1024)
    done = cli(f"estimate {model} --mode generate --seq-len 8 -b 1024 --gpu-mem 2GiB")
    assert done.returncode == 1 and "with no --new-tokens it is 1,016 tokens" in flowing(done.stdout)
    suggested = shlex.split(flowing(done.stdout).rpartition("memplan ")[2])
    assert "--new-tokens" in suggested and cli(*suggested).returncode == 0


@pytest.mark.parametrize(
    ("question", "tokens", "said"),
    [
        ("which {} -b 1 --all", 512, "With no --seq-len, that is for the default of 512 tokens."),
        ("fit {} --gpu t4 --fewest-gpus-for 1", 512, "With no --seq-len, that is for the default of 512 tokens."),
        ("fit {} --gpu t4 --fewest-gpus-for 1", 2**20, "The default length decides this"),
        ("advise {} -b 1 --gpu t4 --top 1", 2**20, "The default length decides this"),
    ],
)
@pytest.mark.slow
def test_the_other_questions_name_a_default_length_too(cli, tmp_path, question, tokens, said):
    model = llama_with_context(tmp_path / "long", tokens)
    assert said in json.loads(cli(f"{question.format(model)} --json").stdout)["reason"]
    assert "--seq-len" not in json.loads(cli(f"{question.format(model)} --seq-len 64 --json").stdout)["reason"]


def test_the_command_after_a_run_repeats_its_options():
    script = Command(["python", "my train.py"], steps=3, fake_data=True, gpus=2, output="shown")
    hint = advise_hint_for_script(Workload(script, accept=("leak-1",)), CardChoice("t4"))
    assert flowing(hint).endswith(
        "memplan advise --gpu t4 --steps 3 --fake-data --gpus 2 --accept leak-1 -- python 'my train.py'"
    )


def test_a_hub_id_or_a_saved_model_needs_no_prefix(tmp_path, monkeypatch):
    assert [Workload(name).model for name in ("owner/name", "./out", "a/b.py:make", "timm:a/b", "jobs/a.yaml")] == [
        *("hf:owner/name", "hf:./out", "a/b.py:make", "timm:a/b", "jobs/a.yaml")
    ]
    monkeypatch.chdir(tmp_path)
    for folder, config in (("saved", {"model_type": "llama"}), ("resnet50", {"rate": 0.1})):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "config.json").write_text(json.dumps(config))
    names = ["saved", "gpt2", "bert-base-uncased", "distilgpt2", "resnet50", "resnet5", "vit-b-16", "x" * 300]
    assert [name for name in names if spelled_out(name) == f"hf:{name}"] == names[:4]


@pytest.mark.parametrize("command", [*(each.name for each in app.registered_commands), "profile trim", "profile new"])
def test_help_opens_with_two_examples_and_names_every_flag(cli, command):
    short, whole = cli(f"{command} --help").stdout, cli(f"{command} --help-all").stdout
    examples = re.search(r"Examples:\n(.*?)\n\n", short, re.DOTALL)[1]
    assert examples.count(f"memplan {command}") == 2 and len(short.splitlines()) <= 50
    flags = set(re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", whole))
    assert flags <= set(re.findall(r"--[\w-]+", short))
    if command != "serving":  # which hands vLLM's flags on
        assert set(re.findall(r"--[\w-]+", re.sub(r" -- .*", "", examples))) <= flags
