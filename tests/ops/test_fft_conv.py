"""What the contract suite cannot know about `fft_conv` on a CPU, against the direct sum in float64.

The layout and the number of channels decide what the kernel's lanes are: 16 channel-last channels fill them,
and a row of one or two is split among them.
"""

import functools

import pytest
import torch
import torch.nn.functional as F

from ssmkernels.ops.fft_conv import Problem, convolve
from tests.contract.running import differentiate
from tests.contract.tolerance import assert_same_bits, relative_error

pytestmark = pytest.mark.usefixtures("cpu_backend")

# Well inside the contract, so that a slightly wrong twiddle shows.
BOUND = 2e-6
LAYOUTS = {"cpu-time_last": False, "cpu-channel_last": True}
both_layouts = pytest.mark.parametrize("channel_last", LAYOUTS.values(), ids=LAYOUTS)
both_lanes = pytest.mark.parametrize(
    ("channels", "channel_last"),
    [(1, False), (16, True)],
    ids=["cpu-lanes_are_time", "cpu-lanes_are_channels"],
)


def draw(batch, channels, length, taps, channel_last, gated=True, filters=()):
    def sequence():
        return (
            torch.randn(batch, length, channels).mT if channel_last else torch.randn(batch, channels, length)
        )

    tensors = {"u": sequence(), "kernel": torch.randn(*filters, channels, taps)}
    return tensors | ({"skip": torch.randn(channels), "gate": sequence()} if gated else {})


def ours(u, kernel, skip=None, gate=None, filter_of_row=None):
    return {"out": convolve(Problem(u, kernel, skip, gate, filter_of_row))}


def direct(lags, u, kernel, skip=None, gate=None, filter_of_row=None):
    """`kernel` holds the taps at `lags`."""
    kernel = kernel if filter_of_row is None else kernel[filter_of_row]
    y = 0 * kernel.sum(-1, keepdim=True) + (0 if skip is None else skip[:, None]) * u
    for lag, tap in zip(lags, kernel.unbind(-1), strict=True):
        y = y + tap[..., None] * F.pad(u, (lag, 0))[..., : u.shape[2]]
    return {"out": y if gate is None else y * F.silu(gate)}


def check(tensors, filter_of_row=None):
    """A long filter keeps only a few of its taps, so that the direct sum is quick."""
    taps, length = tensors["kernel"].shape[-1], tensors["u"].shape[2]
    used = min(taps, length)
    lags = list(range(taps)) if taps <= 40 else sorted({0, used // 3, used - 1, taps - 1})
    kept = tensors["kernel"][..., lags]
    tensors["kernel"].zero_()[..., lags] = kept
    d_out = torch.randn_like(tensors["u"])
    results = differentiate(functools.partial(ours, filter_of_row=filter_of_row), tensors, lambda *_: d_out)
    exact = differentiate(
        functools.partial(direct, lags, filter_of_row=filter_of_row),
        {name: tensor.double() for name, tensor in (tensors | {"kernel": kept}).items()},
        lambda *_: d_out.double(),
    )
    assert not results["d_kernel"][..., length:].any()
    # One sum of random terms may nearly cancel, so its error is measured against its usual size.
    usual = (tensors["u"].norm() * d_out.norm() / d_out.numel() ** 0.5).item()
    for name, expected in exact.items():
        result = results[name][..., lags] if name == "d_kernel" else results[name]
        scale = expected.norm() + (usual if name in ("d_kernel", "d_skip") else 0)
        assert (result - expected).norm() <= BOUND * scale, (name, length, taps)
    return results


def smooth_numbers(limit):
    products = {2**a * 3**b * 5**c for a in range(14) for b in range(9) for c in range(6)}
    return sorted(number for number in products if number <= limit)


@both_lanes
def test_every_size_when_full_and_just_too_short(channels, channel_last):
    sizes = [8 * number for number in smooth_numbers(200 if channel_last else 1024)]
    for number, length in enumerate([*range(1, 8), *sizes]):
        for samples in (length, length + 1):
            check(draw(1, channels, samples, samples, channel_last, gated=(number + samples) % 3 > 0))


@both_lanes
@pytest.mark.parametrize("gated", [False, True], ids=["bare", "gated"])
def test_windows_of_short_filters(channels, channel_last, gated):
    """Halos and hops are multiples of the vector's length, so these end on, before and after their edges."""
    for length in range(512, 1025, 16):
        check(draw(1, channels, length + length % 3 - 1, 1 + length % 5, channel_last, gated))
    for taps in (16, 17, 18, 65, 66, 300):
        check(draw(2, channels, 2501, taps, channel_last, gated))


@both_layouts
@pytest.mark.parametrize(("length", "taps"), [(1, 0), (700, 0), (1, 5), (33, 32), (33, 34), (300, 1000)])
def test_taps_above_and_below_the_length(length, taps, channel_last):
    check(draw(3, 37, length, taps, channel_last))


@both_layouts
@pytest.mark.parametrize(
    ("channels", "length", "taps"), [(17, 16_500, 16_500), (2, 70_001, 70_001), (3, 40_000, 2000)]
)
def test_rows_beyond_the_cache(channels, length, taps, channel_last):
    check(draw(1, channels, length, taps, channel_last))


def test_wide_panels_on_the_cpu():
    """From a million elements on, an even stride makes the kernel take many channels at a time."""
    tensors = draw(9, 256, 500, 500, channel_last=True)
    tensors = {
        name: tensor[:, :250] if tensor.ndim == 3 else tensor[:250] for name, tensor in tensors.items()
    }
    check(tensors)


@both_layouts
@pytest.mark.parametrize(("length", "taps"), [(512, 512), (3072, 20)])
def test_gate_in_the_other_layout(length, taps, channel_last):
    gate = draw(2, 19, length, 0, not channel_last)["gate"]
    check(draw(2, 19, length, taps, channel_last) | {"gate": gate})


@both_layouts
def test_taps_past_the_length_are_not_read(channel_last):
    tensors = draw(2, 16, 50, 64, channel_last)
    clean = differentiate(ours, tensors)
    tensors["kernel"][:, 50:] = torch.nan
    assert_same_bits(differentiate(ours, tensors), clean)


@both_layouts
@pytest.mark.parametrize("factor", [1e30, torch.nan])
@pytest.mark.parametrize(("length", "taps"), [(50, 50), (500, 500), (2000, 5)])
def test_rows_and_channels_are_independent(length, taps, factor, channel_last):
    tensors = draw(3, 30, length, taps, channel_last)
    clean = differentiate(ours, tensors)
    tensors["u"][1, 4] *= factor
    results = differentiate(ours, tensors)
    for name in ("out", "d_gate"):
        if factor == 1e30:
            assert relative_error(results[name][1, 4] / factor, clean[name][1, 4].double()) < BOUND
        results[name][1, 4] = clean[name][1, 4]
    for name in ("d_kernel", "d_skip"):
        results[name][4] = clean[name][4]
    assert_same_bits(results, clean)


@pytest.fixture(params=[1, 5], ids="{}_threads".format)
def _threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@both_layouts
@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize(("channels", "length", "taps"), [(32, 100, 120), (3, 900, 900), (16, 1500, 3)])
def test_filter_of_row(channels, length, taps, channel_last):
    """Five threads also cut through the rows of the filter that most of them use."""
    tensors = draw(9, channels, length, taps, channel_last, filters=(5,))
    results = check(tensors, torch.tensor([3, 1, 3, 3, 2, 3, 1, 3, 3]))
    assert not results["d_kernel"][[0, 4]].any()
