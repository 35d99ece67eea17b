"""Guarantees 1 to 5 for the decoding ops: sizes, strides, dtypes, accuracy and repeatability."""

import pytest
import torch
import torch.nn.functional as F

import ssmkernels
from tests.contract import layouts
from tests.contract.steps import (
    CONV,
    HEADS,
    MAIN,
    PLAIN,
    RING,
    SCAN,
    TOKENS,
    assert_accurate,
    laid_out,
    on,
    over,
)

FORMS = MAIN | {
    "scan_bare": SCAN.without("D", "z", "dt_bias", "dt_softplus"),
    "scan_in_pool": SCAN.pooled(),
    "scan_in_groups": SCAN.taking(B="batch groups size", C="batch groups size"),
    "scan_of_many_channels": SCAN.resized(batch=1, channels=300),
    **{f"scan_of_{size}_states": SCAN.resized(batch=1, size=size) for size in (1, 64, 300)},
    "heads": HEADS,
    "heads_in_one_group": HEADS.taking(B="batch size", C="batch size"),
    "conv_bare": CONV.without("bias", "activation"),
    "conv_in_pool": CONV.pooled(),
    "conv_of_many_channels": CONV.resized(batch=2, channels=300),
    "ring_of_one_token": RING.taking(x="batch channels"),
}


@over(FORMS)
def test_forms(step, backend):
    step.check(on(backend, step.draw()))


@pytest.mark.parametrize("ring", [False, True], ids=["shift", "ring"])
@pytest.mark.parametrize(
    ("width", "kept", "length"),
    [(1, 0, 2), (1, 2, 1), (2, 1, 1), (3, 2, 2), (4, 3, 1), (4, 3, 8), (5, 11, 2), (8, 8, 3), (31, 33, 2)],
)
def test_convolution_against_a_loop(width, kept, length, ring, backend):
    step = (RING if ring else TOKENS).resized(batch=2, channels=19, width=width, kept=kept, length=length)
    tensors = step.draw()
    x, state, weight, bias = [tensors[name].double() for name in ("x", "conv_state", "weight", "bias")]
    out = torch.empty_like(x)
    for row in range(2):
        for t in range(length):
            place = int(tensors["cache_seqlens"][row]) + t if ring else 0
            history = state[row][:, [(place - back) % kept for back in range(width - 1, 0, -1)]]
            out[row, :, t] = F.silu(bias + (weight * torch.cat([history, x[row, :, t, None]], 1)).sum(1))
            if kept:
                state[row, :, place % kept] = x[row, :, t]
                state[row] = state[row].roll(0 if ring else -1, 1)
    tensors = on(backend, tensors)
    assert_accurate(step(**tensors), out)
    assert torch.equal(tensors["conv_state"].cpu(), state.float())


def test_stepping_equals_the_scan(backend):
    u, delta, z = torch.randn(3, 2, 8, 6, device=backend.device)
    B, C = torch.randn(2, 2, 2, 4, 6, device=backend.device)
    A, (D, bias) = -torch.rand(8, 4, device=backend.device), torch.randn(2, 8, device=backend.device)
    state = u.new_zeros(2, 8, 4)
    steps = [
        ssmkernels.selective_state_update(
            state, u[..., t], delta[..., t], A, B[..., t], C[..., t], D, z[..., t], bias, True
        )
        for t in range(6)
    ]
    with ssmkernels.backend("reference"):
        out, last_state = ssmkernels.selective_scan_fn(u.double(), delta, A, B, C, D, z, bias, True, True)
    assert_accurate(torch.stack(steps, -1), out)
    assert_accurate(state, last_state)


@pytest.mark.parametrize("size", [0, 1])
@over(MAIN)
def test_axes_of_size_zero_and_one(step, size, backend):
    for axis in {axis for axes in step.axes.values() for axis in axes.split()} - {"groups", "width"}:
        resized = step.resized(**{axis: size}, groups=1, width=min(4, size + 1))
        resized.check(laid_out(resized, on(backend, resized.draw()), layouts.axes_reversed))


@over(PLAIN)
def test_batch_beyond_65535(step, fused_backend):
    fused_backend.skip_unless_affordable(70_000, 140_000)
    step.check(on(fused_backend, step.resized(batch=70_000, channels=2, size=2).draw()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@over(MAIN)
def test_half_precision(step, dtype, backend):
    with torch.autocast(backend.device.type, dtype):
        step.check(on(backend, step.draw(dtype)))


@over(MAIN)
def test_each_argument_has_its_own_dtype(step, fused_backend):
    floats = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
    integers = [torch.int64, torch.int16, torch.int8]
    for turn in range(3):
        tensors = on(fused_backend, step.draw())
        for index, (name, tensor) in enumerate(tensors.items(), turn):
            choices = (
                integers
                if not tensor.is_floating_point()
                else floats[: 3 if name in ("x", step.state) else 4]
            )
            tensors[name] = tensor.to(choices[index % len(choices)])
        step.check(tensors)


@over(PLAIN)
def test_a_float64_state_is_written_in_place(step):
    tensors = step.draw()
    step.check(tensors | {step.state: tensors[step.state].double()})


@pytest.mark.parametrize("dt", [1e-7, 1e4])
@pytest.mark.parametrize("rate", [0.0, -1e-6, -1e6])
def test_extreme_decays(rate, dt, fused_backend):
    step = SCAN.without("dt_bias", "dt_softplus", "D")
    tensors = on(fused_backend, step.draw())
    step.check(tensors | {"A": torch.full_like(tensors["A"], rate), "dt": torch.full_like(tensors["dt"], dt)})


def test_the_output_comes_from_the_unrounded_state(backend):
    tensors = on(backend, SCAN.draw())
    SCAN.check(tensors | {"state": tensors["state"].bfloat16()})


@pytest.mark.parametrize(
    "layout", [layouts.every_other, layouts.misaligned, layouts.axes_reversed, layouts.sliced, layouts.fenced]
)
@over(MAIN)
def test_layouts(step, layout, fused_backend):
    step.check(laid_out(step, on(fused_backend, step.draw()), layout))


@over(PLAIN)
def test_lazily_negated_inputs(step, backend):
    tensors = on(backend, step.draw())
    step.check(laid_out(step, tensors, layouts.lazily_signed) | {step.state: tensors[step.state]})


@pytest.mark.parametrize(("width", "size"), [(17, 5), (32, 128)])
def test_arguments_with_stride_zero(width, size, backend):
    """As Mamba-2 passes them."""
    tensors = on(backend, HEADS.resized(batch=2, channels=width, size=size).draw())
    for name in ("dt", "A", "D", "dt_bias"):
        one_for_each_head = tensors[name][:, :1, :1] if name == "A" else tensors[name][..., :1]
        tensors[name] = one_for_each_head.expand_as(tensors[name])
    HEADS.check(tensors)


@over(PLAIN)
def test_only_the_given_slice_of_a_state_is_written(step, backend):
    tensors = on(backend, step.draw())
    cache = torch.stack([tensors[step.state]] * 3, 1)
    step.check(tensors | {step.state: cache[:, 1]})
    assert torch.equal(cache[:, 0], tensors[step.state]) and torch.equal(cache[:, 2], tensors[step.state])


@over(MAIN)
def test_offsets_beyond_32_bits(step, fused_backend):
    for axis in {*step.axes[step.state].split(), *step.axes["x"].split()}:
        resized = step.resized(**{axis: 3}, groups=1)
        tensors = on(fused_backend, resized.draw(torch.bfloat16))
        for name in (step.state, "x"):  # Only these, since each takes 4 GiB of a GPU.
            if axis in (axes := step.axes[name].split()):
                tensors[name] = layouts.far_apart(tensors[name], axes.index(axis))
        resized.check(tensors)


@over(PLAIN)
def test_nan_stays_in_its_row(step, backend):
    for name in (name for name, axes in step.axes.items() if axes.startswith("batch")):
        tensors = on(backend, step.draw())
        tensors[name][1] = torch.nan
        out = step(**tensors)
        assert out[1].isnan().all(), name
        assert out[::2].isfinite().all() and tensors[step.state][::2].isfinite().all(), name


@over(PLAIN)
def test_bits_do_not_depend_on_threads(step, cpu_backend):
    tensors, threads, results = step.resized(batch=16, channels=1000).draw(), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            state = tensors[step.state].clone()
            results.append((step(**tensors | {step.state: state}), state))
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))
