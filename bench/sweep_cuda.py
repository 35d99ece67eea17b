"""Timing the CUDA kernels under other launch settings. Each op's cuda*.py holds the winners."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import ssmkernels
from bench.cases import fft_conv
from bench.cases.selective_scan import SHAPES, make_inputs
from bench.contest import Setting
from bench.timing import Run, in_cuda_graph, medians, waiter
from ssmkernels import backends
from ssmkernels.ops.fft_conv import cuda_long, cuda_plan
from ssmkernels.ops.selective_scan import cuda

# The smaller batches lie on both sides of where splitting time should stop paying.
_SHAPES = [*SHAPES[:4], (1, 256, 1536, 16), *[(batch, 2048, 2048, 16) for batch in (2, 3, 4, 6)]]
_CHOICES = {
    "one span": {"split_below": 0},
    **{f"split for {blocks} blocks": {"split_below": blocks, "blocks": blocks} for blocks in (4, 6, 8, 12)},
    **{f"{state} states shared": {"shared_state": state} for state in (0, 64)},
}
_CONVOLUTION_SHAPES = [*fft_conv.SHAPES[:4], (16, 16384, 768)]
_Choices = Mapping[str, contextlib.AbstractContextManager[Any]]


def run(device: torch.device, tiny: bool = False) -> list[dict[str, Any]]:
    """For each shape, the time of each pass with the table's settings and with each change to them."""
    if backends.obstacle("selective_scan_fn", "cuda", device, torch.bfloat16):
        return []
    with ssmkernels.backend("cuda"):
        return [*_sweep_scan(device, tiny), *_sweep_convolution(device, tiny)]


def _sweep_scan(device: torch.device, tiny: bool) -> Iterator[dict[str, Any]]:
    @contextlib.contextmanager
    def changed(changes: dict[str, Any]) -> Iterator[None]:
        settings = {name: entry._replace(**changes) for name, entry in cuda.SETTINGS.items()}
        with mock.patch.multiple(
            cuda, SETTINGS=settings, make_plan=functools.cache(cuda.make_plan.__wrapped__)
        ):
            yield

    scan = functools.partial(ssmkernels.selective_scan_fn, delta_softplus=True)
    for shape in [(1, 17, 8, 4)] if tiny else _SHAPES:
        inputs, d_out = make_inputs(Setting(shape, device, torch.bfloat16))
        choices = {label: changed(changes) for label, changes in _CHOICES.items()}
        yield {"op": "selective_scan", "shape": shape} | _compare(scan, inputs, d_out, choices, tiny)


def _sweep_convolution(device: torch.device, tiny: bool) -> Iterator[dict[str, Any]]:
    make_plan = cuda_plan.make_plan

    @contextlib.contextmanager
    def without_clusters(points: int) -> Iterator[None]:
        with (
            mock.patch.object(cuda_plan, "make_plan", lambda *sizes: make_plan(*sizes[:3], False)),
            mock.patch.object(cuda_long, "WORKSPACE_POINTS", (points, points)),
        ):
            yield

    def convolve(u: Tensor, gate: Tensor, kernel: Tensor) -> Tensor:
        return ssmkernels.fft_conv(u, kernel, gate=gate)

    for shape in [(2, 17, 3)] if tiny else _CONVOLUTION_SHAPES:
        u, gate, d_out = fft_conv.make_sequences(Setting(shape, device, torch.bfloat16))
        choices: dict[str, Any] = {
            f"runs of {items}": mock.patch.object(cuda_plan, "run_items", return_value=items)
            for items in (4, 16, 64)
        }
        if shape[1] > cuda_plan.SLOTS * cuda_plan.THREADS:  # The smallest workspace should stay in L2.
            choices |= {f"workspace of 2^{power}": without_clusters(2**power) for power in (20, 22, 24)}
        inputs = [u, gate, torch.randn(u.shape[1:], device=device)]
        yield {"op": "fft_conv", "shape": shape} | _compare(convolve, inputs, d_out, choices, tiny)


def _compare(
    function: Callable[..., Any], inputs: Sequence[Tensor], d_out: Tensor, choices: _Choices, tiny: bool
) -> dict[str, Any]:
    leaves = [tensor.requires_grad_() for tensor in inputs]
    row: dict[str, Any] = {"forward": {}, "backward": {}}
    choices = {"table": contextlib.nullcontext(), **choices}
    for label, choice in choices.items():
        with choice:
            forward, train = _time(lambda: function(*leaves), leaves, d_out, tiny)
        row["forward"][label], row["backward"][label] = forward, train - forward
    return row


def _time(
    forward: Callable[[], Tensor], leaves: list[Tensor], d_out: Tensor, tiny: bool
) -> tuple[float, float]:
    calls = {"forward": forward, "train": lambda: torch.autograd.grad(forward(), leaves, d_out)}
    runs = {
        name: Run(call, waiter(d_out.device)) if tiny else in_cuda_graph(call, 3)
        for name, call in calls.items()
    }
    times = medians(runs, 3, 0 if tiny else 0.001)
    return times["forward"], times["train"]
