"""S4D's scan over a length of 1, which needs no tables."""

import functools

import torch
import triton
import triton.language as tl

from ssmkernels.backends.triton_launch import Launch
from ssmkernels.ops import triton_complex as cx
from ssmkernels.ops.fused import Outputs
from ssmkernels.ops.s4d_conv.problem import Problem
from ssmkernels.ops.s4d_kernel import triton_modes as modal
from ssmkernels.ops.s4d_kernel.triton_modes import MODES
from ssmkernels.ops.triton_activations import silu

_SEQUENCES = tl.constexpr(8)
_STRIDES = tuple(f"{name}_{axis}" for name in ("u", "gate", "out") for axis in ("row", "channel"))


def forward(problem: Problem, outputs: Outputs) -> None:
    u, A, C, step, skip, gate, initial_state = problem
    strides = [(0, 0) if tensor is None else tensor.stride()[:2] for tensor in (u, gate, outputs.out)]
    kinds = (u.device, u.dtype, None if gate is None else gate.dtype)
    launch = _make_launch(kinds, u.shape[0], *A.shape[:2], step.ndim == 2, *strides)
    launch(u, gate, outputs.out, A, C, step, skip, initial_state, outputs.last_state)


@functools.lru_cache(maxsize=1024)
def _make_launch(
    kinds: tuple[torch.device, torch.dtype, torch.dtype | None],
    batch: int,
    channels: int,
    modes: int,
    step_for_each_row: bool,
    *strides: tuple[int, ...],
) -> Launch:
    programs = triton.cdiv(batch * channels, _SEQUENCES.value)
    sizes = (batch, channels, modes, channels * step_for_each_row)
    return Launch(s4d_single_step, programs, *sizes, *sum(strides, ()), num_warps=4)


@triton.jit(do_not_specialize=("batch", "channels", "modes", "step_row", *_STRIDES))
def s4d_single_step(
    u, gate, out, A, C, step, skip, initial_state, last_state,
    batch: tl.int64, channels: tl.int64, modes: tl.int32, step_row: tl.int64,
    u_row: tl.int64, u_channel: tl.int64, gate_row: tl.int64, gate_channel: tl.int64,
    out_row: tl.int64, out_channel: tl.int64,
):  # fmt: skip
    """x ← a·x + b·u and out = (Re Σ C·x + skip·u) · silu(gate). A lane is a mode."""
    sequence = tl.program_id(0).to(tl.int64) * _SEQUENCES + tl.arange(0, _SEQUENCES)[:, None]
    row, channel = sequence // channels, sequence % channels
    exists = row < batch
    sample = tl.load(u + row * u_row + channel * u_channel, exists, other=0.0).to(tl.float32)
    delta = tl.load(step + row * step_row + channel, exists, other=0.0)

    terms = tl.zeros((_SEQUENCES, MODES), tl.float32)
    for first_mode in range(0, modes, MODES):
        mode = first_mode + tl.arange(0, MODES)[None, :]
        live = exists & (mode < modes)
        _, decay, gain = modal.hold(cx.load_unaligned(A, channel * modes + mode, live), delta)
        state = cx.scale(gain, sample)
        if initial_state is not None:
            state = cx.mul_add(decay, cx.load_unaligned(initial_state, sequence * modes + mode, live), state)
        if last_state is not None:
            cx.store(last_state, sequence * modes + mode, state, live)
        terms += tl.where(live, cx.mul(cx.load_unaligned(C, channel * modes + mode, live), state)[0], 0.0)

    y = tl.sum(terms, 1, keep_dims=True)
    if skip is not None:
        y += tl.load(skip + channel) * sample
    if gate is not None:
        y *= silu(tl.load(gate + row * gate_row + channel * gate_channel, exists, other=0.0).to(tl.float32))[
            0
        ]
    tl.store(out + row * out_row + channel * out_channel, y, exists)
