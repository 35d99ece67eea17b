"""`fft_conv`, described for the contract suite."""

import torch

import ssmkernels
from tests.contract.description import Argument, Op, Variant, sequence_axes, with_channels_last


def _variant(taps="length", channel_last=False, skip=True, gate=True):
    sequence = sequence_axes(channel_last)
    arguments = {"u": Argument(sequence), "kernel": Argument(("channels", taps), free_dims=(1,))}
    arguments |= {"skip": Argument(("channels",))} if skip else {}
    arguments |= {"gate": Argument(sequence)} if gate else {}
    function = with_channels_last(ssmkernels.fft_conv) if channel_last else None
    return Variant(arguments, out_axes=sequence, function=function)


OP = Op(
    name="fft_conv",
    function=ssmkernels.fft_conv,
    variants={
        "time_last": _variant(),
        "channel_last": _variant("taps", channel_last=True),
        "bare": _variant(skip=False, gate=False),
        "no_gate": _variant("taps", gate=False),
        "more_taps_than_samples": _variant(80, channel_last=True, skip=False),
    },
    core_variants=("time_last", "channel_last"),
    sizes={"batch": 2, "channels": 3, "length": 33, "taps": 7},
    width_axis="channels",
    takes_seq_idx=False,
    memory_limit=2,
    # torch.fft serves there, and writes out every spectrum of an input this small.
    memory_limit_on={"triton": 5},
    checkpoint_limit=0.001,
    regimes={
        "tiny": {"u": lambda shape: 1e-25 * torch.randn(shape)},
        "huge": {"u": lambda shape: 1e25 * torch.randn(shape)},
        "offset": {"u": lambda shape: 100 + torch.randn(shape)},
        "saturated": {"gate": lambda shape: 200 * torch.randn(shape)},
    },
)
