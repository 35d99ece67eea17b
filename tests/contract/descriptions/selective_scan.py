"""`selective_scan_fn`, described for the contract suite."""

import torch
import torch.nn.functional as F

import ssmkernels
from tests.contract.description import Argument, Op, Variant
from tests.contract.draws import between, constant, with_zeros

SEQUENCE = ("batch", "channels", "length")
SHARED = ("batch", "state", "length")
CONSTANT = ("channels", "state")


def _decaying(low, high):
    return lambda shape: -between(low, high)(shape)


def _around(centre, spread=0.1):
    return lambda shape: centre + spread * torch.randn(shape)


def _complex_normal(shape):
    return torch.randn(shape, dtype=torch.complex64)


def _complex_rates(shape):
    return torch.complex(-torch.rand(shape), 3 * torch.randn(shape))


def _scan_with_pairs(**arguments):
    """Takes a varying complex B or C with a last axis of 2, so that its length is an axis like any other."""
    for name in ("B", "C"):
        if arguments[name].ndim > 3:
            arguments[name] = arguments[name].flatten(-2)
    return ssmkernels.selective_scan_fn(**arguments)


def _variant(B=SHARED, C=SHARED, channels="channels", extras=("D", "z", "delta_bias"), rates=None, **options):
    """B and C are given as their axes, and `rates` draws a complex A."""
    options = {"delta_softplus": True, **options}
    sequence, modes = ("batch", channels, "length"), (channels, "state")
    draw_number = _complex_normal if rates else torch.randn

    def coefficients(axes):
        if axes == CONSTANT:
            return Argument(modes, draw_number)
        return Argument((*axes, 2) if rates else axes, free_dims=() if axes == SHARED else (1,))

    optional = {"D": Argument((channels,)), "z": Argument(sequence), "delta_bias": Argument((channels,))}
    arguments = {
        "u": Argument(sequence),
        "delta": Argument(sequence, torch.randn if options["delta_softplus"] else between(0.02, 1)),
        "A": Argument(modes, rates or _decaying(0.05, 2), free_dims=(1,)),
        "B": coefficients(B),
        "C": coefficients(C),
        **{name: optional[name] for name in extras},
    }
    return Variant(
        arguments,
        out_axes=sequence,
        options=options,
        state=Argument(("batch", *modes), draw_number),
        time_order=-1 if options.get("reverse") else 1,
        function=_scan_with_pairs if rates else None,
    )


def _grouped(groups):
    return ("batch", groups, "state", "length")


def _slowest_rate(arguments):
    delta, rates = arguments["delta"], arguments["A"].abs()
    if "delta_bias" in arguments:
        delta = F.softplus(delta + arguments["delta_bias"][:, None])
    return float(rates.min() * delta.mean()) if rates.numel() and delta.numel() else 0.0


_UNIT_STEPS = {"delta": _around(0.55), "delta_bias": _around(0)}

OP = Op(
    name="selective_scan_fn",
    function=ssmkernels.selective_scan_fn,
    variants={
        "gated": _variant(),
        "reverse": _variant(reverse=True),
        "bare": _variant(extras=(), delta_softplus=False),
        "ungated": _variant(extras=("D", "delta_bias")),
        # Kernels give a lane to a channel, but to a state where groups are narrow.
        "one_channel": _variant(channels=1),
        "wide_groups": _variant(_grouped(2), _grouped(2), channels=38),
        "narrow_groups": _variant(_grouped(3), _grouped(3), channels=6, reverse=True),
        "unequal_groups": _variant(_grouped(2), _grouped(3), channels=6),
        "constant": _variant(CONSTANT, CONSTANT),
        "constant_B": _variant(CONSTANT, _grouped(2), channels=6),
        "constant_C": _variant(C=CONSTANT),
        "complex": _variant(rates=_complex_rates),
        "complex_constant": _variant(CONSTANT, CONSTANT, rates=_complex_rates, reverse=True),
        "complex_groups": _variant(_grouped(2), CONSTANT, channels=6, rates=_complex_rates),
    },
    core_variants=("gated", "reverse", "one_channel"),
    sizes={"batch": 2, "channels": 8, "length": 33, "state": 4},
    width_axis="channels",
    takes_seq_idx=True,
    memory_limit=1.25,
    checkpoint_limit=0.3,  # a state of 4 for every 16 outputs, and seq_idx
    regimes={
        "zero_rates": {"A": constant(0.0)},
        "some_zero_rates": {"A": with_zeros(_decaying(0.05, 2))},
        "tiny_steps": {"delta": _around(-17)},
        "slow": {"A": _decaying(1e-4, 1e-3), **_UNIT_STEPS},
        "fast": {"A": _decaying(10, 100), **_UNIT_STEPS},
        "huge": {"A": _decaying(1e3, 1e30), "delta": between(1e2, 1e4)},
        # softplus is the identity above 20.
        "steps_around_20": {"A": _decaying(1e-3, 1e-1), "delta": _around(20, 2)},
        "growing": {"A": between(0.05, 0.5), **_UNIT_STEPS},
        "saturated_gates": {"z": _around(0, 200)},
    },
    long_regimes=("zero_rates", "slow"),
    slowest_rate=_slowest_rate,
)
