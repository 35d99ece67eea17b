"""The Triton back end of `selective_state_update`."""

import triton
from torch import Tensor

from ssmkernels.backends.triton_launch import Launch
from ssmkernels.ops.in_place import Kernel
from ssmkernels.ops.selective_state_update.problem import Problem, describe
from ssmkernels.ops.selective_state_update.triton_kernels import state_update

# 8 states for each thread of 4 warps are one or two loads of 16 bytes, and leave registers for a full card.
_TILE_STATES, _LONGEST_ROW = 1024, 128


def _choose_tile(width: int, size: int) -> tuple[int, int]:
    """The channels and the states that a program holds at a time."""
    states = min(triton.next_power_of_2(max(size, 1)), _LONGEST_ROW)
    return min(triton.next_power_of_2(max(width, 1)), _TILE_STATES // states, 128), states


def prepare(problem: Problem, out: Tensor) -> Kernel:
    sizes, strides = describe(problem, out)
    channels, states = _choose_tile(sizes.width, sizes.size)
    return Launch(
        state_update,
        sizes.batch * sizes.heads * triton.cdiv(sizes.width, channels),
        *[stride for its_strides in strides for stride in its_strides],
        sizes.slots, sizes.heads, sizes.heads_per_group, sizes.width, sizes.size,
        channels, states, problem.softplus, problem.A.stride(-1) == 0,
    )  # fmt: skip
