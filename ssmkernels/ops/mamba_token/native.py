"""The C++ back end of a Mamba layer's token: packs the struct of csrc/cpu/mamba_token.cpp."""

from torch import Tensor

from ssmkernels.ops.in_place import Kernel
from ssmkernels.ops.mamba_token.problem import Problem, measure
from ssmkernels.ops.strided_call import StridedCall


def prepare(problem: Problem, out: Tensor) -> Kernel:
    tensors = (*problem, out)
    # Only the states have three axes that count.
    strides = [() if t is None else t.stride()[:: 2 if t.ndim == 3 else 1] for t in tensors[2:]]
    strides = [problem.conv_state.stride(), problem.ssm_state.stride(), *strides]
    return StridedCall("mamba_token", measure(problem), tensors, strides)
