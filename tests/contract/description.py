"""What an op tells the contract suite about itself. descriptions/ has one for each op."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

Draw = Callable[[tuple[int, ...]], torch.Tensor]
# An axis is a name in `Op.sizes`, or a fixed size. The suite gives a meaning to "batch" and "length".
Axes = tuple[str | int, ...]


@dataclass(frozen=True)
class Argument:
    """A tensor argument. `draw` gives random values of a shape; float32 and complex64 ones get gradients."""

    axes: Axes
    draw: Draw = torch.randn
    free_dims: tuple[int, ...] = ()  # Those whose size it chooses itself, so that no size is wrong.
    stands_for_size: bool = False  # Whether an adapter passes on only its size, which tracing can then vary.


@dataclass(frozen=True, eq=False)
class Variant:
    """One way to call an op."""

    arguments: Mapping[str, Argument]  # The first is the main input, whose dtype the output takes.
    out_axes: Axes
    options: Mapping[str, object] = field(default_factory=dict)
    state: Argument | None = None  # `initial_state`, if it takes one. The last state has the same axes.
    time_order: int | None = 1  # 1 from left to right, -1 from right to left, None if it runs both ways.
    function: Callable | None = None  # Replaces `Op.function`, for a variant that needs an adapter.


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    # Called with keywords: a variant's arguments and options, and where they apply `initial_state`,
    # `return_last_state` and `seq_idx`. `spellings` has the op's own words for those.
    function: Callable
    variants: Mapping[str, Variant]
    # The variants with loops or arithmetic of their own, which get the harder tests. The first gets all
    # tests. Keep them few: on a GPU each costs a compilation for each dtype and set of arguments.
    core_variants: tuple[str, ...]
    sizes: Mapping[str, int]  # The default size of each named axis.
    width_axis: str  # The axis across which lanes and tiles lie.
    takes_seq_idx: bool
    # Peak memory of forward with backward, as a multiple of the inputs, outputs and gradients.
    memory_limit: float
    checkpoint_limit: float  # What is saved for backward beside the inputs, as a multiple of the output.
    # Hard values of Δ·A: for each name, the draws that replace those of some arguments.
    regimes: Mapping[str, Mapping[str, Draw]] = field(default_factory=dict)
    # Those to run at length 100,000 too. Each costs the reference several seconds.
    long_regimes: tuple[str, ...] = ()
    # For a scan, the |Δ·A| of its slowest mode, given the arguments.
    slowest_rate: Callable[[Mapping[str, torch.Tensor]], float] | None = None
    spellings: Mapping[str, str] = field(default_factory=dict)
    # Whether its state is the last few inputs, in their dtype, and not a float32 summary of them all.
    state_holds_inputs: bool = False
    negative_ids_are_padding: bool = False
    out_is_float32: bool = False  # Whether the output is, whatever the main input's dtype.
    memory_limit_on: Mapping[str, float] = field(default_factory=dict)  # The back ends with another limit.
    positive: tuple[str, ...] = ()  # The arguments whose NaN is refused where Python can see it.

    def spell(self, keyword):
        return self.spellings.get(keyword, keyword)


def sequence_axes(channel_last):
    return ("batch", "length", "channels") if channel_last else ("batch", "channels", "length")


def with_channels_last(function):
    """Takes and gives (batch, length, channels), so that contiguous tensors have a linear layer's layout."""

    def adapted(**arguments):
        results = function(
            **{name: v.mT if name in ("x", "u", "gate") else v for name, v in arguments.items()}
        )
        return (results[0].mT, results[1]) if isinstance(results, tuple) else results.mT

    return adapted
