"""One call of the S5 scan, in the form that every back end takes."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

# A group's direction is a set of these bits, here and in the kernels.
FORWARD, BACKWARD = 1, 2
DIRECTIONS = {"forward": FORWARD, "backward": BACKWARD, "both": FORWARD | BACKWARD}


class Problem(NamedTuple):
    """Checked arguments. All but `x` are contiguous and float32 (float64 if `x` is; `seq_idx` is int64).

    Brackets mark axes that a call without groups lacks. A scan is one group in one direction.
    """

    x: Tensor  # (batch, length, [groups], state, 2), any strides
    Lambda: Tensor  # ([groups], state, 2), or the same memory as complex64, which saves autograd a view
    step: Tensor  # ([groups], state)
    step_scale: Tensor | None  # (batch, length, [groups])
    initial_state: Tensor | None  # (batch, [scans], state, 2)
    seq_idx: Tensor | None  # (batch, length)
    directions: Sequence[int]  # one for all groups, or one for each
    bilinear: bool


class Gradients(NamedTuple):
    """What a backward kernel fills, all contiguous and shaped like the field of `Problem`."""

    x: Tensor
    Lambda: Tensor
    step: Tensor
    step_scale: Tensor | None
    initial_state: Tensor | None


def count_groups(x: Tensor) -> int:
    return x.shape[2] if x.ndim == 5 else 1


def count_scans(groups: int, directions: Sequence[int]) -> int:
    return groups + groups // len(directions) * directions.count(FORWARD | BACKWARD)


def state_shape(x: Tensor, directions: Sequence[int]) -> tuple[int, ...]:
    """The shape of one token's output, as real pairs and without the batch axis."""
    scans = count_scans(count_groups(x), directions)
    return (scans, x.shape[-2], 2) if x.ndim == 5 or scans > 1 else (x.shape[-2], 2)


def five_strides(tensor: Tensor) -> tuple[int, ...]:
    """Strides along batch, time, group, mode and the real pair, whether or not there is a group axis."""
    strides = tensor.stride()
    return strides if len(strides) == 5 else (strides[0], strides[1], 0, strides[2], strides[3])
