"""The two fused ways to compute S4D's map, and the choice between them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ssmkernels import backends
from ssmkernels.ops import fft_conv, s4d_kernel
from ssmkernels.ops.operators import is_traced
from ssmkernels.ops.s4d_conv import fused
from ssmkernels.ops.s4d_conv.arguments import is_readable
from ssmkernels.ops.s4d_conv.problem import Problem

_USUAL_SIZES = (16, 256, 1024, 32)  # batch, channels, length, modes


def run(problem: Problem, rate: Tensor | None, backend: str, return_last_state: bool) -> tuple[Tensor, Any]:
    """The output and, if it is asked for, the last state. `rate` has one value for each row."""
    # A state would cost the FFT as much as the whole scan does.
    if (
        problem.initial_state is None
        and not return_last_state
        and (rate is None or _can_group(rate, backend))
    ):
        rates, filter_of_row = (None, None) if rate is None else torch.unique(rate, return_inverse=True)
        if fft_is_faster(problem, 1 if rates is None else len(rates), backend) and not _grows(problem):
            return _by_fft(at_rate(problem, rates), filter_of_row), None
    return fused.scan(at_rate(problem, rate), backend, return_last_state)


def _can_group(rate: Tensor, backend: str) -> bool:
    """Rows with the same rate can share a filter, but then get no gradients of their own for that rate."""
    return backend == "cpu" and is_readable(rate) and not rate.requires_grad


def _grows(problem: Problem) -> bool:
    """Whether a mode is seen to grow. An FFT would bury the early outputs under the late ones' rounding."""
    A, step = problem.A.detach(), problem.step.detach()
    return is_readable(A) and is_readable(step) and bool((A[..., 0] * step[:, None] > 0).any())


def at_rate(problem: Problem, rate: Tensor | None) -> Problem:
    return problem if rate is None else problem._replace(step=rate[:, None] * problem.step)


def fft_is_faster(problem: Problem, filters: int, backend: str) -> bool:
    u = problem.u
    sizes = (*u.shape, problem.A.shape[1])
    batch, channels, length, modes = _without_guards(sizes) if is_traced(u) else sizes
    # The filters and their gradients may take no more memory than u and its gradient.
    if 4 * filters > batch * u.dtype.itemsize or not batch * channels * length:
        return False
    if backend != "cpu":
        # From instruction counts, not timings. For each sample, forward with backward, the CUDA transforms
        # take 380 within one block. For every 32 modes the scan takes 300 in half precision, 550 in float32.
        many_modes = modes > (16 if u.dtype == torch.float32 else 32)
        return many_modes and batch >= 4 and length <= 4096 and backends.choose("fft_conv", u) == "cuda"
    # Costs for each sample, in units of what one mode costs the scan, fitted to timings on two Zen 5 cores.
    # Past 2,048 points a transform leaves L2.
    transforms = 17 * max(length / 2048, 1) ** (1 / 3)
    making_filters = (0.6 * transforms + 0.45 * modes) * filters / batch
    second_call = 400_000 / (batch * channels * length)
    # Fewer channels than lanes spread their modes over the lanes, but not the scan's other work.
    scan = modes + 6 * max(16 / channels, 1)
    return transforms + making_filters + second_call < scan


def _without_guards(sizes: Sequence[int]) -> list[int]:
    """Typical values for symbolic sizes. Both routes are right, so neither is worth a recompilation."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # which is slow to import

    return [
        size if has_static_value(size) else usual for size, usual in zip(sizes, _USUAL_SIZES, strict=True)
    ]


def _by_fft(problem: Problem, filter_of_row: Tensor | None) -> Tensor:
    u = problem.u
    kernel = s4d_kernel.generate(s4d_kernel.Problem(problem.A, problem.C, problem.step, u.shape[2]))
    return fft_conv.convolve(fft_conv.Problem(u, kernel, problem.skip, problem.gate, filter_of_row))
