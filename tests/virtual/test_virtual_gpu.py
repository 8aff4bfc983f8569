"""What a program sees on the virtual GPU, and what memplan says when it cannot follow one."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import memplan
from gpu_catalog import MIB, load_catalog
from memplan import BadInputError, Workload
from memplan.records.trace import Portability
from memplan.virtual.gpu import VirtualGpu
from memplan.virtual.operators.work.products import tf32_switches

ROW_BYTES = 1024 * 4


def run(loss, gpu="a100-40gb", batch_size=256, model=lambda: nn.Linear(1024, 1024), **fields):
    """Estimate a task. An assertion that fails inside `loss` comes back as bad input, and so fails the test."""

    def factory():
        return memplan.Task(model(), lambda n, device: torch.randn(n, 1024, device=device), loss)

    return memplan.estimate(Workload(factory, **fields), batch_size, gpu)


def plain(model, x):
    return model(x).sum()


def holding(extra):
    """The bytes that `extra(x)` adds to the peak while its result is alive."""

    def loss(model, x, extra=extra):
        kept = extra(x), torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
        return model(x).sum() + 0 * len(kept)

    bare = run(lambda model, x: loss(model, x, lambda x: None))
    return run(loss).peak_allocated_bytes - bare.peak_allocated_bytes


@pytest.mark.parametrize(
    "call",
    [
        lambda x, number: x.masked_fill(x > 0, number),
        lambda x, number: x.index_fill(0, torch.tensor([0]).cuda(), number),
        lambda x, number: x.copysign(number),
    ],
)
def test_a_tensor_of_one_number_may_stay_on_the_host(call):
    assert holding(lambda x: call(x, torch.tensor(-1e9))) == 256 * ROW_BYTES


@pytest.mark.parametrize("constructor", ["tensor", "as_tensor", "Tensor", "LongTensor"])
def test_a_list_of_numbers_on_the_gpu_makes_a_tensor_on_the_host(constructor):
    def loss(model, x):
        numbers = torch.tensor([3, 5]).cuda()
        made = getattr(torch, constructor)([[numbers[0]], [numbers[1]]])
        assert not made.is_cuda and made.tolist() == [[3], [5]]
        return plain(model, x)

    assert run(loss).fits


def test_a_gradient_penalty_goes_back_through_an_rms_norm():
    def loss(model, x):
        x = x.requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        assert torch.autograd.grad(slope.sum(), model[1].weight, retain_graph=True)[0].is_cuda
        return slope.square().sum()

    assert run(loss, model=lambda: nn.Sequential(nn.RMSNorm(1024), nn.Linear(1024, 1024))).fits


def test_a_gradient_penalty_through_a_recurrent_layer_is_never_said_to_fit():
    def loss(model, x):
        x = x.requires_grad_()
        with torch.backends.cudnn.flags(enabled=False):
            score = (model(x)[0] * x).sum()
        return torch.autograd.grad(score, x, create_graph=True)[0].norm()

    found = run(loss, model=lambda: nn.LSTM(1024, 1024))
    assert found.verdict == "unknown" and "create_graph" in found.reason


def test_forward_mode_holds_a_tangent_for_each_activation():
    def with_tangent(x):
        return torch.func.jvp(torch.sin, (x,), (x,))

    assert holding(with_tangent) == 2 * 256 * ROW_BYTES


def test_sharing_memory_does_nothing_on_the_gpu():
    def loss(model, x):
        assert model.share_memory().weight.is_shared() and not torch.ones(1).is_shared()
        return plain(model, x)

    assert run(loss).fits


def test_a_number_may_be_the_first_operand_of_a_sum():
    assert holding(lambda x: torch.add(0.5, x, alpha=2)) == 256 * ROW_BYTES


def test_the_cards_properties_give_its_own_bandwidth():
    def loss(model, x):
        properties = torch.cuda.get_device_properties(0)
        gb_s = 2 * properties.memory_clock_rate * 1e3 * properties.memory_bus_width / 8 / 1e9
        return model(x).sum() + torch.ones(round(gb_s), MIB // 4, device="cuda").sum()

    cards = [load_catalog().find(name) for name in ("t4", "l4")]
    slow, fast = sorted(cards, key=lambda card: card.speed.bandwidth_gb_s)
    more_bytes = run(loss, fast.id).peak_allocated_bytes - run(loss, slow.id).peak_allocated_bytes
    assert more_bytes / MIB == pytest.approx(fast.speed.bandwidth_gb_s - slow.speed.bandwidth_gb_s, abs=2)


@pytest.mark.parametrize(("threshold", "portability"), [(1, Portability.ANY_CARD), (1000, Portability.SAME_CARD)])
def test_a_choice_by_bandwidth_ties_the_trace_to_its_card_only_if_cards_differ_in_it(threshold, portability):
    gpu = VirtualGpu(load_catalog().find("t4"))
    assert gpu.bandwidth_choice(lambda: gpu.bandwidth_gb_s() > threshold) == (threshold < 320)
    assert gpu.portability is portability


def test_distributions_pass_their_own_checks_with_no_invented_value():
    def loss(model, x):
        actions = torch.distributions.Categorical(logits=model(x))
        noise = torch.distributions.Normal(model(x), model(x).exp()).rsample()
        return actions.log_prob(actions.sample()).sum() + noise.sum()

    found = run(loss)
    assert found.fits and "invented" not in " ".join(found.assumptions)


def test_tensors_answer_as_cuda_tensors():
    def loss(model, x):
        assert x.is_cuda and not x.is_meta and x.device == model.weight.device == torch.device("cuda:0")
        assert x.type() == "torch.cuda.FloatTensor" and x.cuda() is x and x.to("cuda") is x
        assert copy.deepcopy(x).is_cuda and x.new_tensor([1]).is_cuda and not x.cpu().is_cuda
        assert torch.cuda.get_device_capability() == (8, 0) and "A100" in torch.cuda.get_device_name()
        assert x.data_ptr() != model.weight.data_ptr()
        return plain(model, x)

    assert run(loss).fits


def test_values_that_follow_from_constants_are_right():
    def loss(model, x):
        positions = torch.arange(6, device="cuda").view(2, 3).T * 2
        positions[0] += torch.tensor([100, 200], device=x.device)
        assert positions.tolist() == [[100, 206], [2, 8], [4, 10]]
        assert positions[positions > 9].shape == (3,) and positions.max().item() == 206
        return plain(model, x)

    found = run(loss)
    assert found.fits and not any("data" in note for note in found.assumptions)


def test_autocast_follows_cudas_policy():
    def loss(model, x):
        y = model(x)
        assert (y.dtype, y.softmax(1).dtype, y.exp().dtype, y.relu().dtype) == (
            torch.half,
            torch.float,
            torch.float,
            torch.half,
        )
        with torch.autocast("cuda", enabled=False):
            assert model(x).dtype == torch.float
        return y.sum()

    assert run(loss, precision="fp16").fits


def test_a_weight_that_autocast_cached_under_no_grad_still_takes_a_gradient():
    def loss(model, x):
        with torch.no_grad():
            model(x)
        model(x).sum().backward(retain_graph=True)
        assert model.weight.grad is not None
        return model(x).sum()

    assert run(loss, precision="fp16").fits


@pytest.mark.parametrize(
    ("extra", "size_bytes"),
    [
        (lambda x: torch.zeros(MIB, device="cuda"), 4 * MIB),
        (lambda x: torch.zeros(MIB).to(x.device), 4 * MIB),
        (lambda x: torch.zeros(MIB).type_as(x), 4 * MIB),
        (lambda x: x.new_empty(0).resize_(MIB), 4 * MIB),
        (lambda x: torch.add(x, 1, out=x.new_empty(0)), 256 * ROW_BYTES),
        (lambda x: torch.zeros(MIB), 0),
        (lambda x: torch.zeros(MIB, device="meta") + 1, 0),
        (lambda x: x.to("meta").exp(), 0),
        (lambda x: x.view(-1)[5:], 0),
    ],
    ids=["factory", "moved", "type_as", "resized", "out", "host", "meta", "moved to meta", "view"],
)
def test_only_what_is_on_the_gpu_counts(extra, size_bytes):
    assert holding(extra) == size_bytes


def test_a_model_built_on_the_gpu_is_the_same_as_one_moved_there():
    def on_gpu():
        with torch.device("cuda"):
            return nn.Linear(1024, 1024)

    assert run(plain, model=on_gpu).peak_allocated_bytes == run(plain).peak_allocated_bytes


def test_inference_mode_needs_what_no_grad_does():
    def model():
        return nn.Sequential(nn.Unflatten(1, (16, 64)), nn.TransformerEncoderLayer(64, 4), nn.Dropout())

    def loss(model, x):
        with torch.inference_mode():
            return model(x).sum()

    with_mode, without = (run(f, model=model, mode="infer").peak_allocated_bytes for f in (loss, plain))
    assert with_mode == without


def test_reading_the_loss_for_a_log_changes_nothing():
    def loss(model, x):
        y = model(x)
        print(f"{y.sum():.3f}", y.sum().item(), (y.argmax(1) == 0).sum().item())
        return y.sum()

    assert run(loss).fits


def test_of_two_branches_on_the_data_the_larger_counts():
    def loss(model, x):
        y = model(x)
        return y.repeat(100, 1).exp().sum() if (y > 0).any() else y.sum()

    found = run(loss)
    assert found.fits and found.peak_allocated_bytes > 100 * 256 * ROW_BYTES
    assert any("Both ways were tried" in note for note in found.assumptions)


def test_a_guard_against_bad_data_is_passed():
    def loss(model, x):
        assert torch.isfinite(x).all()
        return plain(model, x)

    assert run(loss).fits


def test_a_mask_from_the_data_is_taken_at_its_largest():
    assert holding(lambda x: x[x > 0]) == 256 * ROW_BYTES


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda model, x: model(x).repeat(1 + int((x > 0).sum()), 1).sum(), "depends on numbers in its data"),
        (lambda model, x: model(x).sum() + x[0].repeat_interleave(x[0].long()).sum(), "repeat_interleave"),
        (lambda model, x: model(x).sum() + x.to_sparse(1).sum(), "sparse"),
        (lambda model, x: vars(model).setdefault("kept", []).append(x) or model(x).sum(), "grows by 1.0 MiB"),
        (lambda model, x: torch.cuda.current_blas_handle(), "could not follow PyTorch"),
    ],
    ids=["size from data", "no bound", "sparse", "leak", "driver"],
)
def test_what_cannot_be_followed_never_fits(loss, reason):
    found = run(loss)
    assert found.verdict == "unknown" and reason in found.reason


def test_an_operator_with_no_meta_kernel_is_named_even_if_the_model_catches_the_error():
    def loss(model, x):
        import torch

        library = torch.library.Library("tests", "FRAGMENT")
        library.define("opaque(Tensor x) -> Tensor")
        try:
            torch.ops.tests.opaque(x)
        except Exception:
            print("falling back")
        return plain(model, x)

    found = run(loss)
    assert found.verdict == "unknown" and "tests.opaque" in found.reason


def test_what_cuda_would_refuse_is_bad_input():
    with pytest.raises(BadInputError, match="same dtype"):
        run(lambda model, x: model(x.half()).sum())


def test_a_factory_gets_the_guards_that_a_script_gets():
    def loss(model, x):
        with contextlib.suppress(Exception):
            x.__dlpack__()
        return plain(model, x)

    found = run(loss)
    assert found.verdict == "unknown" and "hands a tensor to another library" in found.reason


def test_a_factory_that_uses_another_allocator_is_in_doubt_every_time(tmp_path):
    (tmp_path / "faiss.py").write_text("get_num_gpus = lambda: 0")
    (tmp_path / "net.py").write_text("import faiss, torch\nfaiss.get_num_gpus()\nmake = lambda: torch.nn.Linear(8, 8)")
    for batch_size in (2, 3):
        found = memplan.estimate(Workload(f"{tmp_path}/net.py:make", input_shape=(8,)), batch_size, "t4")
        assert found.verdict == "unknown" and "uses faiss" in found.reason


def test_operators_with_no_meta_kernel_of_their_own_are_followed():
    def loss(model, x):
        y, labels = model(x), x.new_zeros(256, dtype=torch.long)
        window = torch.hann_window(64, device="cuda")
        sound = torch.istft(torch.stft(y, 64, window=window, return_complex=True), 64, window=window)
        assert torch.linalg.lstsq(x.T, x.T[:, :3]).solution.shape == (256, 3) and torch.geqrf(x).tau.shape == (256,)
        return nn.functional.multi_margin_loss(sound, labels) + x.to_sparse().sum()

    assert run(loss).fits


def test_a_weight_that_never_reached_the_gpu_is_not_taken_for_free():
    found = run(lambda model, x: model(x @ torch.empty(1024, 1024, device="meta")).sum())
    assert found.verdict == "unknown" and "never reached the GPU" in found.reason


def test_the_switches_for_tf32_are_read_in_a_torch_that_has_only_the_older_ones(monkeypatch):
    monkeypatch.delattr(torch._C, "_get_fp32_precision_getter")
    assert tf32_switches() == (False, True)
