"""`causal_conv1d_fn`, described for the contract suite."""

import torch

import ssmkernels
from tests.contract.description import Argument, Op, Variant, sequence_axes, with_channels_last


def _variant(width=4, channel_last=False, bias=True, activation="silu"):
    sequence = sequence_axes(channel_last)
    arguments = {"x": Argument(sequence), "weight": Argument(("channels", width), free_dims=(1,))}
    return Variant(
        arguments | {"bias": Argument(("channels",))} if bias else arguments,
        out_axes=sequence,
        options={"activation": activation},
        state=Argument(("batch", "channels", width - 1)),
        function=with_channels_last(ssmkernels.causal_conv1d_fn) if channel_last else None,
    )


OP = Op(
    name="causal_conv1d_fn",
    function=ssmkernels.causal_conv1d_fn,
    variants={
        "time_last": _variant(),
        "channel_last": _variant(channel_last=True),
        "width_1": _variant(1),
        "bare": _variant(2, channel_last=True, bias=False, activation=None),
        "width_7": _variant(7, activation="swish"),
        # Wider than a vector, and than the Triton kernels unroll.
        "wide": _variant(18, bias=False, activation=None),
        "wide_channel_last": _variant(9, channel_last=True),
    },
    core_variants=("time_last", "channel_last"),
    sizes={"batch": 2, "channels": 8, "length": 33},
    width_axis="channels",
    takes_seq_idx=True,
    memory_limit=1.05,
    checkpoint_limit=0.001,
    regimes={"saturated": {"x": lambda shape: 200 * torch.randn(shape)}},
    spellings={"initial_state": "initial_states", "return_last_state": "return_final_states"},
    state_holds_inputs=True,
    negative_ids_are_padding=True,
)
