"""The C++ back end of `selective_state_update`: packs the struct of csrc/cpu/state_update.h."""

from typing import Any

from torch import Tensor

from ssmkernels.ops import pools
from ssmkernels.ops.in_place import Kernel
from ssmkernels.ops.selective_state_update.problem import Problem, describe
from ssmkernels.ops.strided_call import StridedCall


def prepare(problem: Problem, out: Tensor) -> Kernel:
    sizes, strides = describe(problem, out)
    call = StridedCall("selective_state_update", (*sizes, problem.softplus), (*problem[:-1], out), strides)

    def with_indices(*tensors: Any) -> None:
        *floats, indices, out = tensors
        pools.check_slots("state_batch_indices", indices, sizes.slots)
        call(*floats, indices.long().contiguous(), out)

    return call if problem.state_batch_indices is None else with_indices
