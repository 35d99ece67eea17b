"""The Triton back end of a Mamba layer's token. A launch ends only where a product needs all of a vector."""

from typing import Any

import torch
import triton
from torch import Tensor

from ssmkernels.backends.triton_launch import Launch
from ssmkernels.ops.in_place import Kernel
from ssmkernels.ops.mamba_token.problem import Problem, measure
from ssmkernels.ops.mamba_token.triton_kernels import token_enter, token_project, token_scan

# Few rows for each program, so that one token's products still spread over the whole card.
_ROWS, _MOST_COLUMNS = 2, 2048
_SCAN_CHANNELS, _MOST_STATES = 16, 128


def _block(size: int, most: int) -> int:
    return min(triton.next_power_of_2(max(size, 1)), most)


def prepare(problem: Problem, out: Tensor) -> Kernel:
    batch, features, channels, width, rank, size = measure(problem)
    selected = rank + 2 * size

    def projection(outputs: int) -> Launch:
        programs = batch * triton.cdiv(outputs, _ROWS)
        return Launch(token_project, programs, outputs, channels, _ROWS, _block(channels, _MOST_COLUMNS))

    enter = Launch(
        token_enter, batch * triton.cdiv(channels, _ROWS), *problem.conv_state.stride(),
        *problem.token.stride()[::2], features, channels, width,
        _ROWS, _block(features, _MOST_COLUMNS), triton.next_power_of_2(width),
    )  # fmt: skip
    scan = Launch(
        token_scan, batch * triton.cdiv(channels, _SCAN_CHANNELS), *problem.ssm_state.stride(),
        channels, rank, size, _SCAN_CHANNELS, _block(rank, _MOST_STATES), _block(size, _MOST_STATES),
    )  # fmt: skip
    select, leave = projection(selected), projection(features)

    def launch(*tensors: Any) -> None:
        p, out = Problem._make(tensors[:-1]), tensors[-1]
        u, gate, y, selection = [
            out.new_empty(batch, count, dtype=torch.float32)
            for count in (channels, channels, channels, selected)
        ]
        enter(p.conv_state, p.token, p.in_weight, p.in_bias, p.conv_weight, p.conv_bias, u, gate)
        select(u, p.x_weight, p.x_bias, selection)
        scan(p.ssm_state, u, gate, selection, p.dt_weight, p.dt_bias, p.A_log, p.D, y)
        leave(y, p.out_weight, p.out_bias, out)

    return launch
