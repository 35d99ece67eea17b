"""`mamba_inner_fn`, described for the contract suite. test_mamba_inner.py picks the tests that suit it."""

import torch

import ssmkernels
from tests.contract.description import Argument, Op, Variant

# Fixed, because other axes are sums and multiples of these.
CHANNELS, STATE, RANK = 17, 4, 3


def _weight(*axes, free_dims=()):
    return Argument(axes, lambda shape: torch.randn(shape) / max(shape[-1], 1) ** 0.5, free_dims)


def _real_rates(shape):
    return -torch.rand(shape) - 0.05


def _complex_rates(shape):
    return torch.complex(_real_rates(shape), torch.randn(shape))


def _variant(extras, rates=_real_rates, **options):
    width = STATE if rates is _real_rates else 2 * STATE
    rows = RANK + width * sum(name not in extras for name in ("B", "C"))
    arguments = {
        "xz": Argument(("batch", 2 * CHANNELS, "length")),
        "conv1d_weight": _weight(CHANNELS, 1, 4),
        "x_proj_weight": _weight(rows, CHANNELS),
        "delta_proj_weight": _weight(CHANNELS, RANK),
        "out_proj_weight": _weight("features", CHANNELS),
        "A": Argument((CHANNELS, STATE), rates),
        **extras,
    }
    absent = {name: None for name in ("conv1d_bias", "out_proj_bias") if name not in extras}
    return Variant(arguments, out_axes=("batch", "length", "features"), options=absent | options)


def _vectors(**sizes):
    return {name: Argument((size,)) for name, size in sizes.items()}


_USUAL = _vectors(conv1d_bias=CHANNELS, out_proj_bias="features", D=CHANNELS, delta_bias=CHANNELS)
_BIASES = _vectors(B_proj_bias=STATE, C_proj_bias=STATE)
_NORMS = _vectors(b_rms_weight=STATE, c_rms_weight=STATE, dt_rms_weight=CHANNELS)
_CONSTANT, _SHARED = Argument((CHANNELS, STATE)), Argument(("batch", STATE, "length"))

OP = Op(
    name="mamba_inner_fn",
    function=ssmkernels.mamba_inner_fn,
    variants={
        "usual": _variant(_USUAL),
        "bare": _variant({}, checkpoint_lvl=0),
        "normalised": _variant(_USUAL | _BIASES | _NORMS),
        "given_B": _variant(_USUAL | {"B": _CONSTANT}),
        "given_C": _variant(_USUAL | {"C": _SHARED}),
        "given_both": _variant(_USUAL | {"B": _SHARED, "C": _CONSTANT}),
        "given_and_normalised": _variant(_USUAL | _NORMS | {"B": _SHARED, "C": _CONSTANT}),
        "complex": _variant(_USUAL | _vectors(B_proj_bias=2 * STATE), _complex_rates),
    },
    core_variants=("usual",),
    sizes={"batch": 2, "length": 33, "features": 5},
    width_axis="features",
    takes_seq_idx=True,
    memory_limit=4,
    checkpoint_limit=4,
)
