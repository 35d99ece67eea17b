"""`s4d_kernel` and `s4d_conv`, described for the contract suite."""

import functools

import torch

import ssmkernels
from tests.contract.description import Argument, Op, Variant, sequence_axes, with_channels_last
from tests.contract.draws import between, complex_normal, hard_modes, usual_modes

_MODES = ("channels", "modes")
_SIZES = {"batch": 2, "channels": 2, "length": 33, "modes": 4}


def _lin_modes(shape):
    """S4D-Lin's modes, spread up to the fastest of 32."""
    return torch.complex(torch.tensor(-0.5), torch.linspace(0, 31 * torch.pi, shape[1])).expand(shape).clone()


_REGIMES = hard_modes("A") | {"lin": {"A": _lin_modes, "step": between(1e-3 / 64, 1e-1)}}


def _modes_and_weights(pairs):
    if not pairs:
        return {"A": Argument(_MODES, usual_modes, free_dims=(1,)), "C": Argument(_MODES, complex_normal)}
    A = Argument((*_MODES, 2), lambda shape: torch.view_as_real(usual_modes(shape[:-1])), free_dims=(1,))
    return {"A": A, "C": Argument((*_MODES, 2))}


def _generate(step, A, C, length):
    return ssmkernels.s4d_kernel(A, C, step, length.shape[0])


def _kernel_variant(filters=("batch",), pairs=False):
    """The suite's batch is the axis of filters."""
    length = Argument(("length",), functools.partial(torch.zeros, dtype=torch.int8), stands_for_size=True)
    step = Argument((*filters, "channels"), between(0.02, 0.5))
    arguments = {"step": step, **_modes_and_weights(pairs), "length": length}
    return Variant(arguments, out_axes=(*filters, "channels", "length"))


KERNEL = Op(
    name="s4d_kernel",
    function=_generate,
    variants={"filters": _kernel_variant(), "one_filter": _kernel_variant((), pairs=True)},
    core_variants=("filters",),
    sizes=_SIZES,
    width_axis="modes",
    takes_seq_idx=False,
    memory_limit=1.5,
    checkpoint_limit=0.001,
    regimes=_REGIMES,
    long_regimes=("zero_modes", "slow", "undamped"),
    out_is_float32=True,
)


def _conv_variant(rate=("batch",), channel_last=False, pairs=False, skip=True, gate=True):
    """`rate` is that argument's axes, or its value if it is no tensor."""
    sequence = sequence_axes(channel_last)
    arguments = {"u": Argument(sequence), **_modes_and_weights(pairs)}
    arguments["step"] = Argument(("channels",), between(0.02, 0.5))
    arguments |= {"rate": Argument(rate, between(0.5, 2))} if isinstance(rate, tuple) else {}
    arguments |= {"skip": Argument(("channels",))} if skip else {}
    arguments |= {"gate": Argument(sequence)} if gate else {}
    return Variant(
        arguments,
        out_axes=sequence,
        options={} if "rate" in arguments else {"rate": rate},
        state=Argument(("batch", *_MODES, 2)) if pairs else Argument(("batch", *_MODES), complex_normal),
        function=with_channels_last(ssmkernels.s4d_conv) if channel_last else None,
    )


def _slowest_rate(arguments):
    A, rate = arguments["A"], arguments.get("rate", torch.ones(()))
    rates = (A if A.is_complex() else torch.view_as_complex(A)).abs() * arguments["step"][:, None]
    return float(rates.min() * rate.min()) if rates.numel() and rate.numel() else 0.0


CONV = Op(
    name="s4d_conv",
    function=ssmkernels.s4d_conv,
    variants={
        "row_rates": _conv_variant(),
        # With no skip, which would hide the modes' share of the output when steps are tiny.
        "bare": _conv_variant(None, channel_last=True, skip=False, gate=False),
        "rate_number": _conv_variant(0.7, channel_last=True, pairs=True),
        "rate_scalar": _conv_variant((), gate=False),
    },
    core_variants=("row_rates", "bare"),
    sizes=_SIZES,
    width_axis="channels",
    takes_seq_idx=False,
    memory_limit=2,
    checkpoint_limit=1 / 8,
    regimes=_REGIMES,
    long_regimes=("slow",),
    slowest_rate=_slowest_rate,
    positive=("rate",),
)
