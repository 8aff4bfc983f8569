import pytest
import torch

from memplan.measuring.quick_weights import QuickWeights


def test_a_large_weight_is_filled_to_its_end_with_the_spread_that_was_asked_for():
    with QuickWeights():
        layer = torch.nn.Linear(1024, 700, dtype=torch.bfloat16)
        torch.nn.init.normal_(layer.weight.data.fill_(torch.nan), std=0.02)
    assert layer.weight.float().std().item() == pytest.approx(0.02, rel=0.02)
    assert len(layer.weight.unique(dim=0)) == 700
