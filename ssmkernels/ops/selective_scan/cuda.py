"""The CUDA back end of the selective scan: its launch table, and the structs of csrc/cuda/selective_*."""

import functools
import importlib
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ssmkernels import backends
from ssmkernels.backends import cuda
from ssmkernels.backends.cpu import DTYPE_CODES, addresses
from ssmkernels.ops.fused import Outputs
from ssmkernels.ops.selective_scan.problem import Gradients, Problem, has_closed_form, is_common

CHECKPOINT_STEPS = 16  # kChunkSteps in csrc/cuda/selective_call.h
TILE_CHANNELS = 32
# A lane is a channel here. Triton gives the lanes of narrower groups to states.
NARROWEST_GROUP = 8


class Settings(NamedTuple):
    """How a pass is launched. Blocks have two warps, and are counted for each multiprocessor."""

    # Splitting time adds a pass with as many exponentials, which only pays below this many blocks.
    split_below: float
    blocks: int  # that a split aims for, which is as many as are resident at once
    shared_state: (
        int  # the largest state that waits between chunks in shared memory, where it displaces blocks
    )


SETTINGS = {"forward": Settings(1.4, 6, 64), "backward": Settings(2.0, 4, 32)}
# A split costs a launch, and each span reads the summary of every span before it.
_FEWEST_CHUNKS_TO_SPLIT, _FEWEST_SPAN_CHUNKS, _MOST_SPANS = 12, 3, 64


class Plan(NamedTuple):
    """`Sizes`, and then the library's answer, `Needs`."""

    sizes: tuple[int, ...]
    workspace_floats: int
    blocks: int
    spans: int
    shared_bytes: int
    summary_shared_bytes: int


def forward(problem: Problem, outputs: Outputs) -> None:
    if not serves(problem, outputs.last_state):
        return _triton(problem).forward(problem, outputs)
    fields = *_strided(outputs.out), *addresses([outputs.last_state])
    _launch("forward", problem, outputs.checkpoints, fields)


def backward(
    problem: Problem, checkpoints: Tensor, d_out: Tensor, d_last_state: Tensor | None, gradients: Gradients
) -> None:
    if not serves(problem, d_last_state):
        return _triton(problem).backward(problem, checkpoints, d_out, d_last_state, gradients)
    d, d_out = gradients, _in_lines(d_out)
    fields = (
        *_strided(d_out),
        *addresses([d_last_state]),
        *_strided(d.u, d.delta, d.z, d.B, d.C),
        *addresses((d.A, d.D, d.delta_bias, d.initial_state)),
    )
    _launch("backward", problem, checkpoints, fields)


def serves(problem: Problem, last_state: Tensor | None) -> bool:
    """Whether these kernels take the call. If not, Triton's do.

    The two passes may differ over `last_state` only at length 1, where no checkpoint passes between them.
    """
    u, delta, A, B, C, _, z = problem[:7]
    return (
        is_common(problem)
        and u.dtype == delta.dtype == B.dtype == C.dtype == (u if z is None else z).dtype
        and u.shape[1] >= NARROWEST_GROUP * B.shape[1]
        and u.numel() * A.numel() > 0
        and not has_closed_form(problem, last_state)
    )


@functools.lru_cache(maxsize=1024)
def make_plan(
    name: str, shape: tuple[int, ...], state: int, groups: int, dtype: torch.dtype, device: torch.device
) -> Plan:
    """The launch of the pass `name` for a `u` of `shape`."""
    batch, channels, length = shape
    settings, chunks = SETTINGS[name], -(-length // CHECKPOINT_STEPS)
    blocks = batch * groups * -(-channels // groups // TILE_CHANNELS) / cuda.multiprocessors(device)
    spans = 1
    if blocks < settings.split_below and chunks >= _FEWEST_CHUNKS_TO_SPLIT:
        spans = min(int(settings.blocks / blocks), chunks // _FEWEST_SPAN_CHUNKS, _MOST_SPANS)
    sizes = (*shape, state, groups, DTYPE_CODES[dtype], spans, settings.shared_state)
    return Plan(sizes, *cuda.ask(f"selective_scan_{name}_needs", len(Plan._fields) - 1, *sizes))


def _launch(name: str, problem: Problem, checkpoints: Tensor | None, fields: tuple[int, ...]) -> None:
    u, delta, A, B, C, D, z, delta_bias, initial_state, seq_idx, softplus, reverse = problem
    device = u.device
    plan = make_plan(name, u.shape, A.shape[1], B.shape[1], u.dtype, device)
    workspace = A.new_empty(plan.workspace_floats) if plan.workspace_floats else None
    inputs = [None if tensor is None else _in_lines(tensor) for tensor in (u, delta, z, B, C)]
    dense = addresses((A, D, delta_bias, initial_state, seq_idx, checkpoints, workspace))
    cuda.launch(
        f"selective_scan_{name}", device, *plan.sizes, *_strided(*inputs), *dense, softplus, reverse, *fields
    )


def _strided(*tensors: Tensor | None) -> list[int]:
    fields: list[int] = []
    for tensor in tensors:
        fields += (0, 0, 0, 0) if tensor is None else (tensor.data_ptr(), *tensor.stride())
    return fields


def _in_lines(tensor: Tensor) -> Tensor:
    """The kernels read along time or along the axis before it, so one of the two needs a stride of 1."""
    strides = tensor.stride()
    if 1 in strides[-2:]:
        return tensor
    # What was expanded stays so, which keeps the gradient of a sum small.
    distinct = tensor[tuple(slice(None if stride else 1) for stride in strides[:-1])]
    return distinct.new_empty(distinct.shape).copy_(distinct).expand(tensor.shape)


def _triton(problem: Problem) -> ModuleType:
    backends.require("selective_scan_fn", "triton", problem.u.device, problem.u.dtype)
    return importlib.import_module(f"{__package__}.triton")
