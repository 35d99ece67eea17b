"""`ssmkernels check`: versions, the back end that serves each op on each device, and a self-test."""

import functools
import importlib.metadata
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import ssmkernels
from ssmkernels import backends

_TOLERANCE = 1e-4  # the guaranteed relative error of float32 gradients


def _causal_conv1d_example() -> tuple[Callable[..., Tensor], list[Tensor]]:
    inputs = [torch.randn(2, 75, 37).mT, torch.randn(37, 4), torch.randn(37)]
    return functools.partial(ssmkernels.causal_conv1d_fn, activation="silu"), inputs


def _causal_conv1d_update_example() -> tuple[Callable[..., Tensor], list[Tensor]]:
    def update(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.cat([ssmkernels.causal_conv1d_update(x, state, weight, bias, "silu"), state], -1)

    return update, [torch.randn(2, 37, 1), torch.randn(2, 37, 4), torch.randn(37, 4), torch.randn(37)]


def _selective_state_update_example() -> tuple[Callable[..., Tensor], list[Tensor]]:
    def update(state: Tensor, *others: Any) -> Tensor:
        arguments: Any = (*others, True)  # with softplus
        return torch.cat([ssmkernels.selective_state_update(state, *arguments)[..., None], state], -1)

    x, dt, z = torch.randn(3, 2, 37)
    B, C = torch.randn(2, 2, 16)
    D, dt_bias = torch.randn(2, 37)
    return update, [torch.randn(2, 37, 16), x, dt, -torch.rand(37, 16), B, C, D, z, dt_bias]


def _mamba_step_example() -> tuple[Callable[..., Tensor], list[Tensor]]:
    layer = ssmkernels.nn.Mamba(19).requires_grad_(False)

    def step(token: Tensor, *states: Tensor) -> Tensor:
        return torch.cat([result.flatten() for result in layer.to(token).step(token, *states)])

    return step, [torch.randn(1, 1, 19), torch.randn(1, 38, 4), torch.randn(1, 38, 16)]


def _fft_conv_example() -> tuple[Callable[..., Tensor], list[Tensor]]:
    def convolve(u: Tensor, kernel: Tensor, skip: Tensor, gate: Tensor) -> Tensor:
        return ssmkernels.fft_conv(u, kernel, skip=skip, gate=gate)

    return convolve, [torch.randn(2, 19, 75), torch.randn(19, 75), torch.randn(19), torch.randn(2, 19, 75)]


def _s4d_modes() -> list[Tensor]:
    A = torch.stack([-torch.rand(19, 5), 10 * torch.randn(19, 5)], dim=-1)
    return [A, torch.randn_like(A), 0.1 * torch.rand(19)]


def _s4d_kernel_example() -> tuple[Callable[..., Tensor], list[Tensor]]:
    return functools.partial(ssmkernels.s4d_kernel, length=75), _s4d_modes()


def _s4d_conv_example() -> tuple[Callable[..., Tensor], list[Tensor]]:
    """With a state, which takes the scan. The other route is made of the last two ops."""

    def scan(state: Tensor, *others: Tensor) -> Tensor:
        return ssmkernels.s4d_conv(*others, initial_state=state)

    return scan, [torch.randn(2, 19, 5, 2), torch.randn(2, 19, 75), *_s4d_modes()]


def _s5_scan_example() -> tuple[Callable[..., Tensor], list[Tensor]]:
    """Both directions, at sizes that fill neither a vector nor a tile."""
    Lambda = torch.stack([-torch.rand(19), 10 * torch.randn(19)], dim=-1)
    inputs = [torch.randn(2, 75, 19, 2), Lambda, 0.1 * torch.rand(19), torch.rand(2, 75) + 0.5]
    return functools.partial(ssmkernels.s5_scan, direction="both"), inputs


def _selective_scan_example() -> tuple[Callable[..., Tensor], list[Tensor]]:
    u, delta, z = torch.randn(3, 2, 37, 75)
    B, C = torch.randn(2, 2, 16, 75)
    inputs = [u, delta, -torch.rand(37, 16), B, C, torch.randn(37), z, torch.randn(37)]
    return functools.partial(ssmkernels.selective_scan_fn, delta_softplus=True), inputs


_EXAMPLES = {
    "causal_conv1d_fn": _causal_conv1d_example,
    "causal_conv1d_update": _causal_conv1d_update_example,
    "fft_conv": _fft_conv_example,
    "s4d_conv": _s4d_conv_example,
    "s4d_kernel": _s4d_kernel_example,
    "s5_scan": _s5_scan_example,
    "selective_scan_fn": _selective_scan_example,
    "selective_state_update": _selective_state_update_example,
    "Mamba.step": _mamba_step_example,
}
_WITHOUT_BACKWARD = ("causal_conv1d_update", "selective_state_update", "Mamba.step")


def run() -> int:
    """Print the report. Returns the exit status: 1 if a self-test failed."""
    print(f"ssmkernels {ssmkernels.__version__}, Python {platform.python_version()}, {platform.platform()}")
    triton = next(
        (package.version for package in importlib.metadata.distributions(name="triton")), "not installed"
    )
    print(f"torch {torch.__version__}, Triton {triton}")
    library = backends.cpu.library_path()
    devices = {
        torch.device("cpu"): f"{torch.get_num_threads()} threads, {library.name if library else 'no library'}"
    }
    devices |= {
        torch.device("cuda", i): torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())
    }
    passed = True
    for device, description in devices.items():
        print(f"\n{device} ({description})")
        for op in backends.FUSED_BACKENDS_OF:
            passed &= _report(op, device)
    if len(devices) == 1:
        reason = "torch sees no GPU" if torch.backends.cuda.is_built() else "this build of torch has no CUDA"
        built = "built" if backends.cuda.library_path() else "not built"
        print(f"\ncuda: {reason}; the CUDA library is {built}")
    return int(not passed)


def _report(op: str, device: torch.device) -> bool:
    obstacles = {name: backends.obstacle(op, name, device, torch.float32) for name in backends.BACKENDS}
    serving = backends.fastest(op, device, torch.float32)[0]
    try:
        error = _self_test(op, serving, device)
        passed, outcome = error <= _TOLERANCE, f"relative error {error:.1e}"
    except Exception as failure:  # The other devices still deserve their report.
        passed, outcome = False, f"{type(failure).__name__}: {failure}"
    print(f"  {op}: served by {serving}; self-test {'passed' if passed else 'FAILED'}, {outcome}")
    for name, reason in obstacles.items():
        if reason:
            print(f"    not {name}: {reason}")
    return passed


def _self_test(op: str, backend: str, device: torch.device) -> float:
    """The largest relative error of the output and the gradients, against the float64 reference."""
    torch.manual_seed(0)
    function, inputs = _EXAMPLES[op]()

    def results(name: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        train = op not in _WITHOUT_BACKWARD
        leaves = [tensor.to(device, dtype, copy=True).requires_grad_(train) for tensor in inputs]
        with ssmkernels.backend(name):
            out = function(*leaves)
        gradients = torch.autograd.grad(out.square().sum(), leaves) if train else ()
        return [result.detach().cpu() for result in (out, *gradients)]

    pairs = zip(
        results(backend, device, torch.float32),
        results("reference", torch.device("cpu"), torch.float64),
        strict=True,
    )
    return float(torch.stack([(ours - exact).norm() / exact.norm() for ours, exact in pairs]).max())
