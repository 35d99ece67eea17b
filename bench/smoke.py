"""First contact with a device: loading, a side stream and graph capture. compute-sanitizer runs this too.

Each op runs on each back end that the device has. The sizes leave partial tiles and split time in spans.
"""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import ssmkernels
from bench.cases import s4d_conv, selective_scan
from bench.contest import Setting
from bench.timing import in_cuda_graph, waiter
from ssmkernels import backends

_BATCH, _CHANNELS = 2, 37
_Call = Callable[[], Sequence[Tensor]]


def _trained(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> _Call:
    leaves = [tensor.requires_grad_() for tensor in inputs]

    def train() -> list[Tensor]:
        out, *states = function(*leaves)
        loss = sum((state.sum() for state in states), out.square().sum())
        return [out.detach(), *torch.autograd.grad(loss, leaves)]

    return train


def _seq_idx(length: int, device: torch.device) -> Tensor:
    return (torch.rand(_BATCH, length, device=device) < 0.01).cumsum(1)


def _s5_scan(length: int, device: torch.device) -> _Call:
    shapes = [(_BATCH, length, 2, 19, 2), (2, 19, 2), (2, 19), (_BATCH, length, 2), (_BATCH, 3, 19, 2)]
    x, Lambda, step, scale, state = (torch.rand(shape, device=device) for shape in shapes)
    options: dict = {"direction": ["both", "forward"], "seq_idx": _seq_idx(length, device)}
    return _trained(
        lambda *leaves: ssmkernels.s5_scan(
            *leaves[:4], initial_state=leaves[4], return_last_state=True, **options
        ),
        [x.bfloat16(), -Lambda, step, scale, state],
    )


def _scan_inputs(length: int, device: torch.device) -> tuple[list[Tensor], Tensor]:
    inputs, _ = selective_scan.make_inputs(Setting((_BATCH, length, _CHANNELS, 16), device, torch.bfloat16))
    return inputs, torch.rand(_BATCH, _CHANNELS, 16, device=device)


def _selective_scan(length: int, device: torch.device) -> _Call:
    inputs, state = _scan_inputs(length, device)
    options: dict = {"delta_softplus": True, "return_last_state": True, "seq_idx": _seq_idx(length, device)}
    return _trained(
        lambda *leaves: ssmkernels.selective_scan_fn(*leaves[:8], initial_state=leaves[8], **options),
        [*inputs, state],
    )


def _selective_state_update(length: int, device: torch.device) -> _Call:
    sequences, state = _scan_inputs(1, device)
    inputs: list = [tensor[..., 0] if tensor.ndim == 3 else tensor for tensor in sequences]
    inputs.append(True)
    return lambda: [ssmkernels.selective_state_update(own := state.clone(), *inputs), own]


def _convolution_inputs(length: int, device: torch.device) -> list[Tensor]:
    shapes = [(_BATCH, _CHANNELS, length), (_BATCH, _CHANNELS, 3), (_CHANNELS, 4), (_CHANNELS,)]
    return [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes]


def _causal_conv1d(length: int, device: torch.device) -> _Call:
    seq_idx = _seq_idx(length, device)

    def convolve(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Sequence[Tensor]:
        return ssmkernels.causal_conv1d_fn(x, weight, bias, seq_idx, state, True, activation="silu")

    return _trained(convolve, _convolution_inputs(length, device))


def _causal_conv1d_update(length: int, device: torch.device) -> _Call:
    x, state, weight, bias = _convolution_inputs(1, device)
    return lambda: [ssmkernels.causal_conv1d_update(x, own := state.clone(), weight, bias, "silu"), own]


def _mamba_step(length: int, device: torch.device) -> _Call:
    layer = ssmkernels.nn.Mamba(_CHANNELS, device=device, dtype=torch.bfloat16).requires_grad_(False)
    token = torch.randn(1, 1, _CHANNELS, device=device, dtype=torch.bfloat16)
    return lambda: list(layer.step(token, *layer.allocate_inference_cache(1, 1)))


def _long_inputs(length: int, device: torch.device) -> list[Tensor]:
    """u, the gate and the skip term."""
    shapes = [(_BATCH, _CHANNELS, length), (_BATCH, _CHANNELS, length), (_CHANNELS,)]
    return [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes]


def _fft_conv(length: int, device: torch.device) -> _Call:
    def convolve(u: Tensor, gate: Tensor, skip: Tensor, kernel: Tensor) -> Sequence[Tensor]:
        return [ssmkernels.fft_conv(u, kernel, skip=skip, gate=gate)]

    # On a GPU the longer ones are too long for one block, and take a cluster or a workspace.
    calls = [
        _trained(convolve, [*_long_inputs(steps, device), torch.randn(_CHANNELS, steps, device=device)])
        for steps in (length, 13 * length, 31 * length)
    ]
    return lambda: [result for call in calls for result in call()]


def _s4d_kernel(length: int, device: torch.device) -> _Call:
    modes = s4d_conv.make_modes(_CHANNELS, 19, device)
    return _trained(lambda A, C, step: [ssmkernels.s4d_kernel(A, C, step, length)], modes)


def _s4d_conv(length: int, device: torch.device) -> _Call:
    A, C, step = s4d_conv.make_modes(_CHANNELS, 19, device)
    options: dict = {"rate": torch.rand(_BATCH, device=device) + 0.5, "return_last_state": True}

    def scan(u: Tensor, gate: Tensor, skip: Tensor, state: Tensor, *modes: Tensor) -> Sequence[Tensor]:
        return ssmkernels.s4d_conv(u, *modes, skip=skip, gate=gate, initial_state=state, **options)

    state = torch.rand(_BATCH, *A.shape, 2, device=device)
    return _trained(scan, [*_long_inputs(length, device), state, torch.view_as_real(A), C, step])


CALLS = {
    "Mamba.step": _mamba_step,
    "causal_conv1d_fn": _causal_conv1d,
    "causal_conv1d_update": _causal_conv1d_update,
    "fft_conv": _fft_conv,
    "s4d_conv": _s4d_conv,
    "s4d_kernel": _s4d_kernel,
    "s5_scan": _s5_scan,
    "selective_scan_fn": _selective_scan,
    "selective_state_update": _selective_state_update,
}


def _launch_twice(call: _Call, device: torch.device, graphs: bool) -> float:
    """The first call's time. Raises if the second gives other bits."""
    start = time.perf_counter()
    expected = call()
    waiter(device)(None)
    first_call, results = time.perf_counter() - start, []
    if graphs:
        graph = in_cuda_graph(lambda: results.append(call()))  # which warms up on a side stream
        graph.wait(graph.call())
    else:
        results.append(call())
    torch.testing.assert_close(results[-1], expected, rtol=0, atol=0)
    return first_call


def run(device: torch.device, graphs: bool) -> str:
    torch.manual_seed(0)
    length, names = (1100, {"cuda", "triton"}) if device.type == "cuda" else (11, {"cpu"})
    passed = []
    for op, make_call in CALLS.items():
        for name in filter(names.__contains__, backends.FUSED_BACKENDS_OF[op]):
            if reason := backends.obstacle(op, name, device, torch.bfloat16):
                passed.append(f"{op} could NOT run on {name} ({reason})")
                continue
            with ssmkernels.backend(name):
                seconds = _launch_twice(make_call(length, device), device, graphs)
            passed.append(f"{op} on {name} {seconds:.1f} s")
    return f"passed, with these first calls: {'; '.join(passed)}"
