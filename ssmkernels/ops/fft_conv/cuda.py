"""The CUDA back end of the long convolution: the two passes, and the layout that csrc/cuda/fft_* wants."""

import torch
from torch import Tensor

from ssmkernels.backends import cuda
from ssmkernels.backends.cpu import DTYPE_CODES
from ssmkernels.ops.fft_conv import cuda_long, cuda_plan
from ssmkernels.ops.fft_conv.cuda_launch import Operands, Sizes, launch
from ssmkernels.ops.fft_conv.problem import Gradients, Problem
from ssmkernels.ops.fused import Outputs

# Asking for clusters loads a kernel, and shorter filters would not choose them.
_FEWEST_CLUSTER_TAPS = 1024


def forward(problem: Problem, outputs: Outputs) -> None:
    u, kernel, skip, gate, _ = problem
    if not u.numel():
        return
    out = _time_last_buffer(outputs.out)
    operands = Operands(_time_last(u), None if gate is None else _time_last(gate), out, kernel, skip)
    _run(problem, _plan(problem), operands, looks_back=True)
    _deliver(out, outputs.out)


def backward(
    problem: Problem, checkpoints: Tensor, d_out: Tensor, d_last_state: None, gradients: Gradients
) -> None:
    u, kernel, skip, gate, _ = problem
    if kernel.shape[1] > u.shape[2] or not u.numel():
        gradients.kernel.zero_()
    if not u.numel():
        if gradients.skip is not None:
            gradients.skip.zero_()
        return
    d_u = _time_last_buffer(gradients.u)
    d_gate = None if gradients.gate is None else _time_last_buffer(gradients.gate)
    gate = None if gate is None else _time_last(gate)
    inputs = _time_last(u), gate, None, kernel, skip, _time_last(d_out)
    plan = _plan(problem)
    if d_gate is not None and plan.overlap:
        _run(problem, plan, Operands(*inputs, d_gate=d_gate), looks_back=True)
        operands = Operands(*inputs, d_u, None, gradients.kernel, gradients.skip)
    else:
        operands = Operands(*inputs, d_u, d_gate, gradients.kernel, gradients.skip)
    _run(problem, plan, operands, looks_back=False)
    _deliver(d_u, gradients.u)
    if d_gate is not None and gradients.gate is not None:
        _deliver(d_gate, gradients.gate)


def _plan(problem: Problem) -> cuda_plan.Plan:
    _, channels, length = problem.u.shape
    taps = min(problem.kernel.shape[1], length)
    has_clusters = taps >= _FEWEST_CLUSTER_TAPS and cuda.passes("fft_conv_probe_clusters", problem.u.device)
    return cuda_plan.make_plan(channels, length, taps, has_clusters)


def _run(problem: Problem, plan: cuda_plan.Plan, operands: Operands, looks_back: bool) -> None:
    """What a window holds beyond its own samples lies before them if it `looks_back`, and else after."""
    (batch, channels, length), device, transform = problem.u.shape, problem.u.device, plan.transform
    taps, items = min(problem.kernel.shape[1], length), batch * plan.windows
    if items > cuda_plan.MOST_ITEMS:
        raise ValueError(f"u has {items} windows in each channel; expected at most {cuda_plan.MOST_ITEMS}")
    columns, lead = transform.blocks * cuda_plan.THREADS, plan.overlap * looks_back
    sizes = Sizes(channels, length, taps, transform.radix, columns, plan.hop, lead, 0, items, 1)
    if transform.levels:
        return cuda_long.run(device, transform, sizes, operands)
    name = "clusters" if transform.blocks > 1 else "blocks"
    sizes = sizes.in_runs(device)
    d_filter, d_skip = operands.d_filter, operands.d_skip
    if d_filter is None or sizes.runs == 1:
        return launch(name, device, sizes, operands)
    parts = d_filter.new_empty(sizes.runs, channels, max(taps, 1))
    # The skip's gradient is the first tap's, which is stored even where the filter has none.
    launch(name, device, sizes, operands._replace(d_filter=parts, d_skip=None if taps else parts))
    torch.sum(parts[:, :, :taps], 0, out=d_filter[:, :taps])
    if d_skip is not None:
        torch.sum(parts[:, :, 0], 0, out=d_skip)


def _is_time_last(tensor: Tensor) -> bool:
    return tensor.stride(2) == 1 or tensor.shape[2] == 1


def _time_last(tensor: Tensor) -> Tensor:
    if _is_time_last(tensor):
        return tensor
    # What was expanded stays so, which keeps the gradient of a sum small.
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:2])]
    copy = distinct.new_empty(distinct.shape)
    _transpose(distinct.mT, copy.mT)
    return copy.expand(tensor.shape)


def _time_last_buffer(result: Tensor) -> Tensor:
    return result if _is_time_last(result) else result.new_empty(result.shape)


def _deliver(buffer: Tensor, result: Tensor) -> None:
    if buffer is not result:
        _transpose(buffer, result)


def _transpose(source: Tensor, target: Tensor) -> None:
    """A copy that is fast where the source has a stride of 1 on the last axis, and the target before it."""
    fields = [DTYPE_CODES[source.dtype], *source.shape]
    for tensor in (source, target):
        fields += (tensor.data_ptr(), *(stride * tensor.element_size() for stride in tensor.stride()))
    cuda.launch("fft_conv_transpose", source.device, *fields)
