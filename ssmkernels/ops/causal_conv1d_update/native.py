"""The C++ back end of `causal_conv1d_update`: packs the struct of csrc/cpu/conv_update.h."""

from typing import Any

from torch import Tensor

from ssmkernels.ops import pools
from ssmkernels.ops.causal_conv1d_update.problem import Problem, describe
from ssmkernels.ops.in_place import Kernel
from ssmkernels.ops.strided_call import StridedCall


def prepare(problem: Problem, out: Tensor) -> Kernel:
    sizes, strides = describe(problem, out)
    call = StridedCall("causal_conv1d_update", (*sizes, problem.silu), (*problem[:-1], out), strides)

    def with_integers(*tensors: Any) -> None:
        *floats, counts, indices, out = tensors
        pools.check_slots("conv_state_indices", indices, sizes.slots)
        call(*floats, *[None if t is None else t.long().contiguous() for t in (counts, indices)], out)

    return call if problem.cache_seqlens is None and problem.conv_state_indices is None else with_integers
