"""S4D's filter, from its modes."""

from torch import Tensor

from ssmkernels import backends
from ssmkernels.ops.s4d_kernel import fused, reference
from ssmkernels.ops.s4d_kernel.arguments import make_problem
from ssmkernels.ops.s4d_kernel.problem import Problem


def s4d_kernel(A: Tensor, C: Tensor, step: Tensor, length: int) -> Tensor:
    """The impulse response of each channel's modes under a zero-order hold.

        K[t] = Re Σ C · (exp(step·A) - 1) / A · exp(step·A·t)

    There is no factor 2 for conjugate modes; fold it into `C`, with B.

    Args:
        A, C: (channels, modes) complex, or real with a last axis of 2.
        step: (channels,), or (filters, channels) for several filters from the same modes.
        length: the number of taps.

    Returns:
        K, of shape (*step.shape, length), in float32 unless `A` or `step` has double precision.

    Example:
        A = torch.complex(-torch.rand(64, 32), torch.randn(64, 32))
        K = s4d_kernel(A, torch.randn_like(A), torch.full((64,), 0.01), 1000)
    """
    return generate(make_problem(A, C, step, length))


def generate(problem: Problem) -> Tensor:
    backend = backends.choose("s4d_kernel", problem.step)
    if backend == "reference":
        return reference.generate(problem)
    return fused.generate(problem, backend, False)[0]
