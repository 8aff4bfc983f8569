"""`memplan which`"""

import json
import sys
from dataclasses import replace

import pytest
import torch

import memplan
from gpu_catalog import GIB
from memplan import Workload
from memplan.questions.short_list import short_list, worth_naming
from memplan.records.offers import Offer, ShortList
from memplan.records.results import Verdict

RESNET = "resnet18 -b 600"


def test_cards_come_smallest_first_and_agree_with_estimate(cli):
    done = cli(f"which {RESNET} --json")
    cards = json.loads(done.stdout)["cards"]
    fitting = [card for card in cards if card["verdict"] == "fits"]
    sizes = [card["capacity_bytes"] for card in fitting]
    assert done.returncode == 0 and cards[: len(fitting)] == fitting and sizes == sorted(sizes) and sizes[0] > 12 * GIB
    for card in cards[0], cards[len(cards) // 2], cards[-1]:
        found = memplan.estimate(Workload("resnet18"), 600, card["gpu"])
        for key in ("verdict", "peak_allocated_bytes", "needed_bytes", "headroom_bytes", "step_seconds"):
            assert getattr(found, key) == card[key]
    assert "g5.xlarge" in cli(f"which {RESNET} --all").stdout


@pytest.mark.slow
def test_the_short_list_leads_and_the_fix_for_a_near_miss_fits(cli):
    found = memplan.which(Workload("resnet18"), 600)
    text = cli(f"which {RESNET}").stdout
    assert f"Smallest  {found.cards[0].gpu}" in text and "Fastest" in text and "Cheapest" not in text
    assert found.cards[len(found.cards) // 2].gpu not in text
    miss = found.near_misses[0]
    assert not miss.estimate.fits and len(miss.fix.changes) == 1 and f"- {miss.estimate.gpu} is " in text
    assert cli(f"estimate {RESNET} --gpu {miss.estimate.gpu}", *miss.fix.flags).returncode == 0


def offer(gpu, gibibytes, seconds, price=None, gpus=1, verdict=Verdict.FITS):
    memory = {"capacity_bytes": gibibytes * GIB, "available_bytes": gibibytes * GIB}
    work = {"work_seconds": seconds, "work_price": price and seconds and price * seconds}
    return Offer(gpu=gpu, gpu_name=gpu, gpus=gpus, verdict=verdict, price=price, **memory, **work)


def test_the_cheapest_goes_by_the_work_and_the_fastest_is_no_larger_than_it_must_be():
    offers = [
        offer("too close", 8, 1, price=0.1, verdict=Verdict.TIGHT),
        offer("many", 8, 1, gpus=8),
        offer("slow", 16, 100, price=1),
        offer("quick", 40, 10.1, price=3),
        offer("large", 80, 10, price=4),
    ]
    assert short_list(offers) == ShortList(smallest="slow", fastest="quick", cheapest="quick")
    assert short_list([offer("a", 8, None, price=2), offer("b", 16, None, price=1)]) == ShortList("a", None, "b")


@pytest.mark.parametrize(("vendor", "fastest"), [("NVIDIA", "l4"), ("AMD", "mi355x")])
def test_the_other_makers_card_is_named_only_if_it_is_priced_or_alone_fits(monkeypatch, vendor, fastest):
    monkeypatch.setattr("memplan.questions.short_list.vendor_of_torch", lambda: vendor)
    offers = [offer("l4", 24, 10), offer("mi355x", 288, 1)]
    assert short_list(worth_naming(offers)) == ShortList(fastest, fastest)
    assert short_list(worth_naming([offers[0], offer("mi355x", 288, 1, price=5)])).fastest == "mi355x"
    assert short_list(worth_naming([offer("l4", 24, 10, verdict=Verdict.TIGHT), offers[1]])).smallest == "mi355x"


class Block(torch.nn.Sequential):
    pass


def wide():
    return torch.nn.Sequential(*(Block(torch.nn.Linear(32768, 32768)) for _ in range(24)))


def test_a_job_too_large_for_any_card_gets_the_fewest_gpus_in_powers_of_two():
    workload = Workload(wide, input_shape=(32768,))
    found = memplan.which(workload, 1)
    (offer,) = (card for card in found.cards if card.gpu == "a100-80gb")
    enough, too_few = (replace(workload, strategy="fsdp", gpus=gpus) for gpus in (offer.gpus, offer.gpus // 2))
    traced = memplan.estimate(enough, 1, offer.gpu)
    assert min(card.gpus for card in found.cards) > 1 and not memplan.estimate(too_few, 1, offer.gpu).fits
    assert traced.fits and traced.peak_allocated_bytes == pytest.approx(offer.peak_allocated_bytes, rel=0.001)


def test_prices_put_the_cheapest_first(cli, tmp_path):
    config = tmp_path / "memplan.toml"
    config.write_text('[prices]\nt4 = 0.1\nh100-80gb = "0.5"\ng5.xlarge = 1\n"g5.12xlarge" = 0.75\n')
    cards = json.loads(cli(f"which resnet18 -b 800 --json --config {config}").stdout)["cards"]
    assert [(card["priced_as"], card["price"]) for card in cards[:3]] == [
        ("h100-80gb", 0.5),
        ("g5.12xlarge", 0.75),
        (None, None),
    ]
    config.write_text("[prices]\nh1000 = 2\n")
    done = cli(f"which {RESNET} --config {config}")
    assert done.returncode == 2 and "h1000" in done.stderr


@pytest.mark.parametrize(("gibibytes", "code"), [(100, 0), (1000, 1)])
def test_a_script_is_judged_on_every_card(cli, tmp_path, gibibytes, code):
    (tmp_path / "job.py").write_text(f"import torch\ntorch.empty({gibibytes} * 2**28, device='cuda')")
    done = cli("which --json --", sys.executable, tmp_path / "job.py")
    cards = json.loads(done.stdout)["cards"]
    assert done.returncode == code and bool(cards) == (not code) and all(c["capacity_bytes"] > 100 * GIB for c in cards)


def test_a_job_that_cannot_be_followed_fits_nowhere():
    found = memplan.which(Workload(lambda: torch.eye(2).cuda().to_sparse(1), input_shape=(2,)), 1)
    assert found.verdict == "unknown" and not found.cards and "sparse" in found.reason
