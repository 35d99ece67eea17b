"""First contact with a device: loading, a side stream and graph capture. compute-sanitizer runs this too."""

import time

import torch
from torch import Tensor

import ssmkernels
from bench.timing import in_cuda_graph, waiter


def run(device: torch.device, graphs: bool) -> str:
    """Raises if two ways of launching disagree. The sizes leave partial tiles and split time in spans."""
    torch.manual_seed(0)
    length = 1100 if device.type == "cuda" else 11
    shapes = [(2, length, 2, 19, 2), (2, 19, 2), (2, 19), (2, length, 2), (2, 3, 19, 2)]
    x, Lambda, step, scale, state = (torch.rand(shape, device=device) for shape in shapes)
    leaves = [tensor.requires_grad_() for tensor in (x.bfloat16(), -Lambda, step, scale, state)]
    seq_idx = (torch.rand(2, length, device=device) < 0.01).cumsum(1)
    results: list[Tensor] = []

    def train() -> None:
        out, last = ssmkernels.s5_scan(
            *leaves[:4],
            direction=["both", "forward"],
            initial_state=leaves[4],
            return_last_state=True,
            seq_idx=seq_idx,
        )
        results[:] = [out.detach(), *torch.autograd.grad(out.square().sum() + last.sum(), leaves)]

    start = time.perf_counter()
    train()
    waiter(device)(None)
    first_call, expected = time.perf_counter() - start, list(results)
    if graphs:
        graph = in_cuda_graph(train)  # which warms up on a side stream
        graph.wait(graph.call())
    else:
        train()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    return f"passed; the first call took {first_call:.1f} s"
