"""Guarantee 8 for the decoding ops, and what writing in place without a backward pass asks of them."""

import re

import pytest
import torch

from tests.contract.steps import MAIN, PLAIN, POOLED, RING, SCAN, assert_accurate, on, over
from tests.contract.test_errors import FAULTS


def assert_refused(step, tensors, name, was):
    with pytest.raises((TypeError, ValueError), match=rf"^{name} .*{re.escape(was)}.*expected"):
        step(**tensors)


@pytest.mark.parametrize("fault", FAULTS)
@over(MAIN)
def test_wrong_kind_of_argument(step, fault, backend):
    spoil, was = FAULTS[fault]
    tensors = on(backend, step.draw())
    step(**tensors)  # A remembered call must not let a wrong one through.
    for name, tensor in tensors.items():
        assert_refused(step, tensors | {name: spoil(tensor)}, name, was)


@over(MAIN)
def test_each_axis_and_device_is_checked(step, backend):
    tensors = on(backend, step.draw())
    step(**tensors)
    for name in tensors.keys() - {"x"}:
        elsewhere = "meta" if backend.device.type == "cpu" else "cpu"
        assert_refused(step, tensors | {name: tensors[name].to(elsewhere)}, name, elsewhere)
        for dim, axis in enumerate(step.axes[name].split()):
            if axis not in ("slots", "width") and (name, axis) != ("state", "size"):
                shape = list(tensors[name].shape)
                shape[dim] = 2 if axis == "kept" else shape[dim] + 1
                assert_refused(
                    step, tensors | {name: tensors[name].new_zeros(shape)}, name, str(tuple(shape))
                )


@over(PLAIN)
def test_a_state_that_cannot_be_overwritten(step, backend):
    tensors = on(backend, step.draw())
    state = tensors[step.state]
    assert_refused(step, tensors | {step.state: state[:1].expand_as(state)}, step.state, "strides")
    windows = state.as_strided(state.shape, (state.stride(0), 1, 1))
    assert_refused(step, tensors | {step.state: windows}, step.state, "strides")
    assert_refused(step, tensors | {step.state: torch._neg_view(state)}, step.state, "negation")


@over(POOLED)
def test_padding_rows_give_zero_and_change_nothing(step, backend):
    tensors = on(backend, step.draw())
    tensors["x"][:] = torch.nan
    tensors[step.indices] = torch.tensor([-1, -1, -(2**62)], device=backend.device)
    before = tensors[step.state].clone()
    assert not step(**tensors).any()
    assert torch.equal(tensors[step.state], before)


@pytest.mark.parametrize("index", [5, 2**32 + 1, 2**63 - 1])
@over(POOLED)
def test_index_past_the_pool(step, index, backend):
    tensors = on(backend, step.draw()) | {step.indices: torch.tensor([4, index, 0], device=backend.device)}
    before = tensors[step.state].clone()
    if backend.for_gpu:
        out = step(**tensors)
        assert out[1].isnan().all() and out[::2].isfinite().all()
        assert torch.equal(tensors[step.state][1:4], before[1:4])
    else:
        assert_refused(step, tensors, step.indices, str(index))
        assert torch.equal(tensors[step.state], before)


@over(POOLED)
def test_repeated_index(step, backend):
    tensors = on(backend, step.draw()) | {step.indices: torch.tensor([4, 1, 4], device=backend.device)}
    if not backend.for_gpu:
        return assert_refused(step, tensors, step.indices, "4 twice")
    out, state = step.exact(tensors | {step.indices: torch.tensor([-1, 1, -1])})
    assert_accurate(step(**tensors)[1], out[1])
    assert_accurate(tensors[step.state][:4], state[:4])


def test_any_count_is_a_place_in_the_ring(backend):
    counts = [-(2**63), -1, 2**63 - 1]
    tensors = on(backend, RING.draw())
    out, state = RING.exact(tensors | {"cache_seqlens": torch.tensor([count % 7 for count in counts])})
    assert_accurate(RING(**tensors | {"cache_seqlens": torch.tensor(counts, device=backend.device)}), out)
    assert_accurate(tensors["conv_state"], state)


@over(PLAIN)
def test_autograd_notices_that_the_state_has_changed(step, backend):
    tensors = on(backend, step.draw())
    loss = (tensors[step.state] * torch.ones((), requires_grad=True)).sum()
    step(**tensors)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@over(PLAIN)
def test_inference_mode(step, backend):
    with torch.inference_mode():
        step.check(on(backend, step.draw()))


@over(PLAIN)
def test_stepping_with_gradients_enabled_works_and_backward_raises(step, fused_backend):
    for name in step.axes.keys() - {step.state}:
        tensors = on(fused_backend, step.draw())
        tensors[name].requires_grad_()
        out = step.check(tensors)
        assert not tensors[step.state].requires_grad
        with pytest.raises(RuntimeError, match=f"{step.op} has no backward pass"):
            (out.sum() + tensors[name].sum()).backward()


@pytest.mark.parametrize("view", [False, True], ids=["whole", "view"])
@over(PLAIN)
def test_a_state_with_a_history(step, view, fused_backend):
    """A prefill outside `no_grad` leaves one."""
    tensors = on(fused_backend, step.draw())
    leaf = tensors[step.state].requires_grad_()
    assert_refused(step, tensors, step.state, "leaf")
    cache = torch.stack([leaf, leaf]) if view else leaf.clone()
    for _ in range(2):
        step.check(tensors | {step.state: cache[1] if view else cache})
    with pytest.raises(RuntimeError, match="no backward pass"):
        cache.sum().backward()


def test_forward_mode_is_refused(fused_backend):
    tensors = on(fused_backend, SCAN.draw())
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        SCAN(**tensors | {"x": torch.autograd.forward_ad.make_dual(tensors["x"], tensors["x"])})


@over(MAIN)
def test_the_reference_has_gradients(step, reference_backend):
    tensors = step.resized(channels=2, size=2).draw(torch.float64)
    names = [name for name, tensor in tensors.items() if tensor.is_floating_point()]

    def two_steps(*leaves):
        own = tensors | {name: leaf.clone() for name, leaf in zip(names, leaves, strict=True)}
        return step(**own) + step(**own), own[step.state]

    assert torch.autograd.gradcheck(two_steps, [tensors[n].requires_grad_() for n in names], fast_mode=True)
