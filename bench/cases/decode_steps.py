"""`causal_conv1d_update` and `selective_state_update`, as a Mamba layer calls them for one token."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import ssmkernels
from bench import upstream
from bench.cases import selective_scan
from bench.cases.causal_conv1d import WIDTH
from bench.contest import OURS, Case, Contender, Contest, Setting, Target, compiled

_BATCHES = (1, 16, 256)
_CHANNELS = 1536
_Step = Callable[..., Tensor]


def _channels_last(tensor: Tensor) -> Tensor:
    """A copy with its last two axes swapped. PyTorch is faster with the long axis last."""
    return tensor.mT.clone(memory_format=torch.contiguous_format)


def _contest(
    op: str, peer: str, call: _Step, plain: _Step, state: Tensor, table: Tensor, inputs: Sequence[Tensor]
) -> Contest:
    """Both `call(function, state, table, *inputs)` and `plain(state, table, *inputs)` advance `state`.

    `table` is the parameter with a row for each channel. `plain` takes it and `state` with channels last.
    """

    def by_kernel(package: object) -> Contender:
        own = state.clone()
        step = functools.partial(call, getattr(package, op), own, table, *inputs)
        return Contender(step, None, lambda: [step(), own.clone()])

    def by_pytorch(function: _Step) -> Contender:
        own = _channels_last(state)
        step = functools.partial(function, own, _channels_last(table), *inputs)
        return Contender(step, None, lambda: [step(), own.mT.clone()])

    contenders = {OURS: lambda: by_kernel(ssmkernels)}
    if state.is_cuda:
        contenders[peer] = lambda: by_kernel(upstream.load(state.device))
    else:
        contenders["PyTorch"] = lambda: by_pytorch(plain)
        contenders["PyTorch, compiled"] = lambda: by_pytorch(compiled(plain))
    read_once = table.nbytes + sum(tensor.nbytes for tensor in inputs)
    return Contest(contenders, moved_bytes=2 * state.nbytes + read_once + inputs[0].nbytes)


def _build_convolution(setting: Setting) -> Contest:
    def call(update: _Step, state: Tensor, weight: Tensor, x: Tensor, bias: Tensor) -> Tensor:
        return update(x, state, weight, bias, "silu")

    def plain(state: Tensor, weight: Tensor, x: Tensor, bias: Tensor) -> Tensor:
        state.copy_(torch.cat([state[:, 1:], x[:, None]], 1))
        return F.silu((state * weight).sum(1) + bias)

    (batch, channels), device, dtype = setting
    shapes = [(batch, channels, WIDTH), (channels, WIDTH), (batch, channels), (channels,)]
    state, weight, *inputs = (torch.randn(shape, device=device, dtype=dtype) for shape in shapes)
    return _contest("causal_conv1d_update", "causal-conv1d", call, plain, state, weight, inputs)


def _build_scan(setting: Setting) -> Contest:
    def call(update: _Step, state: Tensor, A: Tensor, x: Tensor, dt: Tensor, *rest: Tensor) -> Tensor:
        return update(state, x, dt, A, *rest, True)

    def plain(state: Tensor, A: Tensor, *inputs: Tensor) -> Tensor:
        x, dt, B, C, D, z, bias = inputs
        step = F.softplus(dt + bias)
        state.mul_((step[:, None] * A).exp_()).addcmul_((step * x)[:, None], B[..., None])
        return ((state * C[..., None]).sum(1) + D * x) * F.silu(z)

    batch, channels, size = setting.shape
    sequences, _ = selective_scan.make_inputs(setting._replace(shape=(batch, 1, channels, size)))
    x, dt, A, *rest = (tensor[..., 0] if tensor.ndim == 3 else tensor for tensor in sequences)
    state = torch.randn(batch, channels, size, device=setting.device, dtype=setting.dtype)
    return _contest("selective_state_update", "mamba-ssm", call, plain, state, A, [x, dt, *rest])


CONVOLUTION = Case(
    "causal_conv1d_update",
    axes="batch, channels",
    shapes={device: [(batch, _CHANNELS) for batch in _BATCHES] for device in ("cpu", "cuda")},
    tiny_shape=(2, 3),
    largest_random_shape=(256, 4000),
    build=_build_convolution,
    targets={"cpu": Target(), "cuda": Target()},
    ops=["causal_conv1d_update"],
)

SCAN = Case(
    "selective_state_update",
    axes="batch, channels, state",
    shapes={device: [(batch, _CHANNELS, 16) for batch in _BATCHES] for device in ("cpu", "cuda")},
    tiny_shape=(2, 3, 4),
    largest_random_shape=(256, 4000, 64),
    build=_build_scan,
    targets={"cpu": Target(), "cuda": Target()},
    ops=["selective_state_update"],
)
