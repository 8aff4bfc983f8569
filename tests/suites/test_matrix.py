import csv
import json

import memplan
from memplan.reports.text.markup import csv_table


def test_each_cell_is_what_fit_says_even_from_a_helper_process(cli):
    done = cli("matrix alexnet --gpu t4 --allocator-cap 2GiB --precision fp32,fp16,bf16 --jobs 2 --json")
    fp32, fp16, bf16 = json.loads(done.stdout)["results"]
    alone = memplan.fit(memplan.Workload("alexnet", precision="fp16"), gpu="t4", allocator_cap="2GiB")
    assert (fp16["max_batch_size"], fp16["batch_size"]) == (alone.max_batch_size, alone.batch_size)
    assert fp16["gain_over_fp32"] == round(fp16["max_batch_size"] / fp32["max_batch_size"], 3)
    assert (done.returncode, bf16["verdict"]) == (0, "unsupported")


def test_memory_at_given_batch_sizes_in_every_format(cli, tmp_path):
    reports = f"--report {tmp_path}/m.csv --report {tmp_path}/m.md"
    done = cli(f"matrix alexnet --gpu-mem 3GiB -b 32,2048 --mode train,infer --precision fp32 -j 1 {reports}")
    rows = list(csv.DictReader((tmp_path / "m.csv").read_text().splitlines()))
    assert [(row["mode"], row["batch_size"], row["verdict"]) for row in rows[:3]] == [
        ("train", "32", "fits"),
        ("train", "2048", "oom"),
        ("infer", "32", "fits"),
    ]
    assert done.returncode == 0 and "Headroom" in done.stdout
    assert "| alexnet | train | 3GiB | fp32 | 2048 | oom |" in (tmp_path / "m.md").read_text()


def test_an_unknown_model_is_bad_input(cli):
    done = cli("matrix resnet5O --gpu t4 -j 1")
    assert (done.returncode, done.stdout) == (2, "") and "Did you mean resnet50" in done.stderr


def test_csv_has_no_formulas():
    (row,) = csv.reader(csv_table([["=1+1", " @x", "-a,b", "plain", -5]], "abcde").splitlines()[1:])
    assert row == ["'=1+1", "' @x", "'-a,b", "plain", "-5"]
