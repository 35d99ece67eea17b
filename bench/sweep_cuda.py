"""Timing the CUDA selective scan under other launch settings. `SETTINGS` in its cuda.py holds the winners."""

from typing import Any
from unittest import mock

import torch

import ssmkernels
from bench.cases.selective_scan import SHAPES, make_inputs
from bench.contest import Setting
from bench.timing import Run, in_cuda_graph, medians, waiter
from ssmkernels import backends
from ssmkernels.ops.selective_scan import cuda

# The smaller batches lie on both sides of where splitting time should stop paying.
_SHAPES = [*SHAPES[:4], (1, 256, 1536, 16), *[(batch, 2048, 2048, 16) for batch in (2, 3, 4, 6)]]
_CHOICES = {
    "one span": {"split_below": 0},
    **{f"split for {blocks} blocks": {"split_below": blocks, "blocks": blocks} for blocks in (4, 6, 8, 12)},
    **{f"{state} states shared": {"shared_state": state} for state in (0, 64)},
}


def run(device: torch.device, tiny: bool = False) -> list[dict[str, Any]]:
    """For each shape, the time of each pass with the table's settings and with each change to them."""
    if backends.obstacle("selective_scan_fn", "cuda", device, torch.bfloat16):
        return []
    results = []
    for shape in [(1, 17, 8, 4)] if tiny else _SHAPES:
        inputs, d_out = make_inputs(Setting(shape, device, torch.bfloat16))
        leaves = [tensor.requires_grad_() for tensor in inputs]
        row: dict[str, Any] = {"shape": shape, "forward": {}, "backward": {}}
        for label, changes in {"table": {}, **_CHOICES}.items():
            settings = {name: entry._replace(**changes) for name, entry in cuda.SETTINGS.items()}  # type: ignore[arg-type]
            cuda.make_plan.cache_clear()
            with mock.patch.object(cuda, "SETTINGS", settings), ssmkernels.backend("cuda"):
                forward, train = _time(leaves, d_out, tiny)
            row["forward"][label], row["backward"][label] = forward, train - forward
        results.append(row)
    cuda.make_plan.cache_clear()
    return results


def _time(leaves: list[Any], d_out: torch.Tensor, tiny: bool) -> tuple[float, float]:
    def forward() -> torch.Tensor:
        return ssmkernels.selective_scan_fn(*leaves, delta_softplus=True)  # type: ignore[misc]

    calls = {"forward": forward, "train": lambda: torch.autograd.grad(forward(), leaves, d_out)}
    runs = {
        name: Run(call, waiter(d_out.device)) if tiny else in_cuda_graph(call, 3)
        for name, call in calls.items()
    }
    times = medians(runs, 3, 0 if tiny else 0.001)
    return times["forward"], times["train"]
