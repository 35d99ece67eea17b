"""The Triton back end of `causal_conv1d_update`."""

import triton
from torch import Tensor

from ssmkernels.backends.triton_launch import Launch
from ssmkernels.ops.causal_conv1d_update.problem import Problem, describe
from ssmkernels.ops.causal_conv1d_update.triton_kernels import conv_update
from ssmkernels.ops.in_place import Kernel

_CHANNELS = 128  # one for each thread of 4 warps
_SAMPLES = 4  # loaded together: all of Mamba's


def prepare(problem: Problem, out: Tensor) -> Kernel:
    sizes, strides = describe(problem, out)
    return Launch(
        conv_update,
        sizes.batch * triton.cdiv(sizes.channels, _CHANNELS) * (sizes.length > 0),
        *[stride for its_strides in strides for stride in its_strides],
        sizes.slots, sizes.channels, sizes.length, sizes.kept, sizes.width, _CHANNELS, _SAMPLES, problem.silu,
    )  # fmt: skip
