"""Each radix, level and kind of window of the CUDA long convolution, at the sizes where plans change.

test_sanitizers.py runs this file again under AddressSanitizer.
"""

from dataclasses import replace

import pytest
import torch

from ssmkernels.backends import cuda as library
from ssmkernels.ops.fft_conv import cuda_long, cuda_plan
from ssmkernels.ops.fft_conv.cuda_plan import CLUSTERS, CORE_RADICES, RADICES, SLOTS, THREADS, Plan, Transform
from tests.contract import layouts
from tests.contract.backends import CUDA
from tests.contract.cases import Case
from tests.contract.description import Argument
from tests.contract.descriptions import fft_conv
from tests.contract.running import differentiate, random_gradient
from tests.contract.tolerance import Expectation, assert_same_bits, expect
from tests.cuda import host

pytestmark = pytest.mark.usefixtures("on_cuda")

_GATED = fft_conv.OP.variants["time_last"]
_WITH_TAPS = replace(_GATED, arguments=_GATED.arguments | {"kernel": Argument(("channels", "taps"))})
OP = replace(fft_conv.OP, variants=fft_conv.OP.variants | {"taps": _WITH_TAPS})
KINDS = {"block": Transform(4), "cluster": Transform(10, 2), "level": Transform(4, levels=(2,))}


def case(length, taps=None, batch=2, channels=2, variant="taps", precision="float32"):
    sizes = {"batch": batch, "channels": channels, "length": length, "taps": length if taps is None else taps}
    return Case(OP, variant, precision=precision).resized(**sizes)


def run(call, layout=layouts.time_last, drawn=None):
    """At any size, unlike the contract suite."""
    inputs = layouts.laid_out(call, call.cast(drawn or call.draw(), CUDA.device), layout)
    return differentiate(call.bind(), inputs, lambda *out: layout(random_gradient(*out), call.axes("out")))


def assert_right_in_both_orders(call, layout=layouts.time_last):
    results = []
    for order in (host.Order.ASCENDING, host.Order.DESCENDING):
        with host.in_order(order):
            results.append(run(call, layout))
    expect(call).check(results[0])
    assert_same_bits(*results)


@pytest.fixture
def force(monkeypatch):
    """Fixes the transform, and how many items a block takes."""

    def fix(transform, run_items=2):
        if transform.blocks > 1 and not library.passes("fft_conv_probe_clusters", CUDA.device):
            pytest.skip("needs a card with clusters")
        monkeypatch.setattr(
            cuda_plan, "make_plan", lambda _, length, taps, __: Plan.of(transform, length, taps)
        )
        monkeypatch.setattr(cuda_plan, "run_items", lambda *_: run_items)

    return fix


@pytest.mark.parametrize("radix", RADICES)
def test_every_radix_full_and_with_a_channel_left_over(radix, force):
    force(Transform(radix))
    assert_right_in_both_orders(case(radix * THREADS, batch=3, channels=SLOTS // radix + 1))


@pytest.mark.parametrize("transform", [Transform(*cluster) for cluster in CLUSTERS], ids=lambda t: t.size)
def test_every_cluster(transform, force):
    force(transform)
    assert_right_in_both_orders(case(transform.size, channels=1))


@pytest.mark.parametrize("length", [*(radix * THREADS + 1 for radix in RADICES), 8193, 16385, 32769])
def test_one_sample_more_than_a_transform_holds(length):
    call = case(length, batch=1)
    expect(call).check(run(call))


@pytest.mark.parametrize(("level", "radix"), [(2, CORE_RADICES[1]), *((level, 4) for level in RADICES[1:])])
def test_every_radix_of_a_level(level, radix, force):
    force(Transform(radix, levels=(level,)))
    assert_right_in_both_orders(case(level * radix * THREADS - 1, batch=1, channels=SLOTS // level % 3 + 1))


@pytest.mark.parametrize("levels", [(2, 3), (3, 2, 2)], ids=str)
def test_levels_within_levels(levels, force):
    force(transform := Transform(4, levels=levels))
    assert_right_in_both_orders(case(transform.size, batch=1, channels=2))


@pytest.mark.parametrize("variant", ["taps", "no_gate"])
@pytest.mark.parametrize(
    ("transform", "taps", "length"),
    [
        (Transform(1), 0, 513),
        (Transform(1), 1, 512),
        (Transform(1), 2, 3 * 255 + 1),
        (Transform(1), 200, 5 * 57),  # Windows reach back past the start of the row.
        (Transform(3), 300, 2 * 469 - 1),
        (KINDS["cluster"], 3000, 2 * 2121 + 1000),
        (KINDS["level"], 1100, 3 * 949 + 1),
    ],
    ids=str,
)
def test_windows_in_runs_that_cross_rows(transform, taps, length, variant, force):
    force(transform, run_items=4)
    assert_right_in_both_orders(
        case(length, taps, variant=variant), layouts.fenced if taps else layouts.sliced
    )


@pytest.mark.parametrize("rows", [1, 2, 6], ids=["single_items", "some_items", "some_channels"])
def test_slabs_of_the_workspace(rows, force, monkeypatch):
    force(KINDS["level"])
    monkeypatch.setattr(cuda_long, "WORKSPACE_POINTS", (rows * 2048,) * 2)
    call = case(2000, batch=3, channels=3)
    expect(call).check(run(call))


@pytest.mark.parametrize("precision", ["all_bfloat16", "mixed_halves", "half_parameters"])
@pytest.mark.parametrize("kind", KINDS)
def test_dtypes_at_odd_addresses(kind, precision, force):
    force(KINDS[kind])
    assert_right_in_both_orders(case(1001, batch=1, precision=precision), layouts.misaligned)


@pytest.mark.parametrize("precision", ["float32", "all_bfloat16"])
@pytest.mark.parametrize("layout", [layouts.time_first, layouts.every_other])
def test_other_layouts_over_several_patches(layout, precision):
    assert_right_in_both_orders(case(130, channels=67, precision=precision), layout)


@pytest.mark.parametrize(
    ("length", "taps"), [(100_000, 100_000), (100_000, 20_000), (100_000, 40), (10**6, 10**6)]
)
def test_very_long_rows(length, taps):
    if host.SANITIZED:
        pytest.skip("short rows take the same kinds of plan")
    call = case(length, taps, batch=1, channels=1)
    expect(call).check(run(call))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("poison", [torch.nan, 1e30])
def test_a_row_touches_no_other_in_its_block(poison, kind, force):
    force(KINDS[kind])
    call = case(1000, channels=3)
    drawn = call.draw()
    clean = run(call, drawn=drawn)
    drawn["u"][0, 1, 5] = poison
    results = run(call, drawn=drawn)
    assert not (results["out"][0, 1, 5:] == clean["out"][0, 1, 5:]).any()
    for name in ("out", "d_gate"):
        results[name][0, 1] = clean[name][0, 1]
    for name in ("d_kernel", "d_skip"):
        results[name][1] = clean[name][1]
    assert_same_bits(results, clean)


@pytest.mark.parametrize("axis", ["batch", "channels", "length"])
def test_offsets_beyond_32_bits(axis):
    if host.SANITIZED:
        pytest.skip("AddressSanitizer would touch the shadow of all 4 GiB")
    call = case(19, precision="all_bfloat16").resized(**{axis: 3})
    inputs = call.inputs(CUDA)
    inputs["u"] = layouts.far_apart(inputs["u"], call.dim("u", axis))
    expect(call).check(differentiate(call.bind(), inputs))


def test_the_gradient_of_a_sum_is_expanded():
    call = case(300, channels=3)

    def ones(_, out):
        return out.new_ones(()).expand(out.shape)

    Expectation(call, incoming=ones).check(differentiate(call.bind(), call.inputs(CUDA), ones))


def test_a_failed_launch_raises(monkeypatch):
    assert library.obstacle(torch.empty(0, device=CUDA.device).device) is None  # cached before calls fail
    monkeypatch.setattr(library, "_function", lambda *_: lambda fields: b"out of luck")
    with pytest.raises(RuntimeError, match=r"fft_conv_blocks could not be launched .*out of luck"):
        run(case(10))
