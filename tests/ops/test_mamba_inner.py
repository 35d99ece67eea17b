"""`mamba_inner_fn` against upstream's reference, and its memory setting."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

import ssmkernels
from ssmkernels.ops import mamba_inner
from tests.contract.cases import Case
from tests.contract.descriptions.mamba_inner import CHANNELS, OP, RANK, STATE
from tests.contract.observers import bytes_kept
from tests.contract.running import as_leaves, differentiate
from tests.contract.tolerance import assert_same_bits, float32_bound, relative_error

pytestmark = pytest.mark.usefixtures("cpu_backend")
USUAL, NORMALISED = Case(OP, "usual"), Case(OP, "normalised")


def ours(**options):
    return lambda **tensors: {"out": ssmkernels.mamba_inner_fn(**tensors, **options)}


def assert_close(results, expected):
    assert results.keys() == expected.keys()
    for name in expected:
        assert relative_error(results[name], expected[name]) <= float32_bound(name), name


@pytest.mark.parametrize("variant", ["usual", "given_B", "given_C", "given_both", "complex"])
def test_against_upstreams_reference(variant, upstream):
    tensors, theirs = Case(OP, variant).draw(), upstream().mamba_inner_fn
    assert_close(differentiate(ours(), tensors), differentiate(lambda **t: {"out": theirs(**t)}, tensors))


@pytest.mark.parametrize("checkpoint_lvl", [0, 1])
@pytest.mark.parametrize("weights", ["twos", "random"])
def test_norms_are_applied_once_and_differentiated(checkpoint_lvl, weights, upstream):
    """Upstream's reference has no norms, so they are written out here around its scan."""
    theirs, tensors = upstream(), NORMALISED.draw()
    if weights == "twos":
        tensors |= {name: torch.full_like(value, 2) for name, value in tensors.items() if "rms" in name}

    def normalise(x, weight):
        return (weight * x / (x.square().mean(-1, keepdim=True) + 0.01).sqrt()).mT

    def expected(xz, A, D, delta_bias, **t):
        x, z = xz.chunk(2, 1)
        u = F.silu(theirs.causal_conv1d_fn(x, t["conv1d_weight"][:, 0], t["conv1d_bias"]))
        low_rank, B, C = (u.mT @ t["x_proj_weight"].T).split([RANK, STATE, STATE], -1)
        delta = normalise(low_rank @ t["delta_proj_weight"].T, t["dt_rms_weight"])
        B = normalise(B + t["B_proj_bias"], t["b_rms_weight"])
        C = normalise(C + t["C_proj_bias"], t["c_rms_weight"])
        y = theirs.selective_scan_fn(u, delta, A, B, C, D, z, delta_bias, True)
        return {"out": y.mT @ t["out_proj_weight"].T + t["out_proj_bias"]}

    results = differentiate(ours(checkpoint_lvl=checkpoint_lvl, b_c_dt_rms_eps=0.01), tensors)
    assert_close(results, differentiate(expected, tensors))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("channel_last", [False, True])
def test_checkpoint_lvl_changes_only_the_memory(autocast, channel_last):
    tensors = USUAL.resized(length=500).draw()
    if channel_last:
        tensors["xz"] = tensors["xz"].mT.contiguous().mT
    if autocast:
        tensors["xz"] = tensors["xz"].bfloat16()
    keeping, recomputing = (torch.autocast("cpu", enabled=autocast)(ours(checkpoint_lvl=n)) for n in (0, 1))
    assert_same_bits(differentiate(recomputing, tensors), differentiate(keeping, tensors))
    leaves = as_leaves(tensors)
    saved = bytes_kept(lambda: keeping(**leaves)) - bytes_kept(lambda: recomputing(**leaves))
    assert saved == tensors["xz"].nbytes  # u and delta, each half of that


def test_recomputation_leaves_no_cycle(monkeypatch):
    convolve, results = mamba_inner.causal_conv1d_fn, []

    def watched(*arguments, **keywords):
        results.append(weakref.ref(out := convolve(*arguments, **keywords)))
        return out

    monkeypatch.setattr(mamba_inner, "causal_conv1d_fn", watched)
    gc.disable()
    try:
        out = ours()(**as_leaves(USUAL.draw()))["out"]
        out.sum().backward()
        assert [result() for result in results] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["A", "x_proj_weight", "delta_proj_weight", "conv1d_weight"])
def test_changing_a_weight_before_backward_is_an_error(name):
    tensors = USUAL.draw()
    out = ours()(**as_leaves(tensors))["out"]
    tensors[name].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_second_derivative_on_the_reference():
    tensors = {name: tensor.double() for name, tensor in USUAL.resized(batch=1, length=3).draw().items()}
    xz = tensors.pop("xz").requires_grad_()
    with ssmkernels.backend("reference"):
        assert torch.autograd.gradgradcheck(lambda xz: ours()(xz=xz, **tensors)["out"], [xz], fast_mode=True)


def test_the_gradient_of_xz_has_its_layout():
    for xz in (torch.randn(2, 2 * CHANNELS, 33), torch.randn(2, 33, 2 * CHANNELS).mT):
        assert differentiate(ours(), USUAL.draw() | {"xz": xz})["d_xz"].stride() == xz.stride()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("xz", torch.ones(2, 35, 33), r"shape \(2, 35, 33\); expected \(batch, 2 · channels, length\)"),
        ("conv1d_weight", torch.ones(17, 4), r"shape \(17, 4\); expected \(17, 1, taps\)"),
        ("conv1d_weight", torch.ones(17, 1, 0), r"shape \(17, 1, 0\); expected"),
        ("conv1d_bias", torch.ones(1), r"shape \(1,\); expected \(17,\)"),
        ("x_proj_weight", torch.ones(12, 17), r"shape \(12, 17\); expected \(11, 17\)"),
        ("delta_proj_weight", torch.ones(3, 17), r"shape \(3, 17\); expected \(17, rank\)"),
        ("out_proj_weight", torch.ones(17, 5), r"shape \(17, 5\); expected \(features, 17\)"),
        ("out_proj_bias", torch.ones(1), r"shape \(1,\); expected \(5,\)"),
        ("B_proj_bias", torch.ones(1), r"shape \(1,\); expected \(4,\)"),
        ("dt_rms_weight", torch.ones(3), r"shape \(3,\); expected \(17,\)"),
        ("checkpoint_lvl", 2, "is 2; expected 0 or 1"),
    ],
)
def test_errors_name_the_argument(name, value, message):
    with pytest.raises(ValueError, match=f"^{name} .*{message}"):
        ssmkernels.mamba_inner_fn(**USUAL.draw() | {name: value})


def test_norms_refuse_complex_rates():
    with pytest.raises(ValueError, match=r"^b_rms_weight is given, but A is complex"):
        ssmkernels.mamba_inner_fn(**Case(OP, "complex").draw(), b_rms_weight=torch.ones(STATE))
