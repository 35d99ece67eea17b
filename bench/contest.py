"""What a benchmark case provides: contenders that compute the same thing, and the targets for ours."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

OURS = "ssmkernels"
_MOST_PEER_BYTES = 3.5e9  # on a CPU, where running out of memory ends the process


def variant(words: str) -> str:
    """The name of another way to run ours. It is reported beside OURS, and is not a peer."""
    return f"{OURS}, {words}"


def is_peer(name: str) -> bool:
    return not name.startswith(OURS)


class Setting(NamedTuple):
    """One row of a benchmark table."""

    shape: tuple[int, ...]
    device: torch.device
    dtype: torch.dtype


@dataclasses.dataclass
class Contender:
    """One implementation, ready to run on the row's data."""

    forward: Callable[[], Any]
    train: Callable[[], Any] | None  # forward with backward, if the case has a backward
    results: Callable[[], Sequence[Tensor]]  # outputs and gradients, in a layout common to all contenders
    wait: Callable[[Any], Any] | None = None  # for work that is not on torch's stream
    graphed: Callable[[], Callable[[], Any]] | None = None  # for a contender that captures its own CUDA graph


@dataclasses.dataclass
class Contest:
    """Contenders are built on demand, so that a missing or oversized peer costs only its own entry."""

    contenders: Mapping[str, Callable[[], Contender]]
    moved_bytes: int | None = None  # the least memory traffic of the whole work, if that is the limit
    tensor_bytes: int | None = None  # inputs, outputs and gradients
    state_updates: int | None = None
    products: Callable[[], Any] | None = None  # a call with only the needed matrix products, if ours has more
    # Ours with backward on an easier task, by that task's name. Our time is reported over each of these.
    yardsticks: Mapping[str, Callable[[], Any]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Target:
    """Speed over the fastest peer: the geometric mean, and the least for any shape.

    It is for forward with backward, or for forward where the case has no backward.
    """

    mean: float | None = None
    each: float | None = None
    most_over_products: float | None = None  # our time over that of the matrix products, for any shape
    mean_over_products: float | None = None
    bandwidth_share: Mapping[tuple[int, ...], float] = dataclasses.field(default_factory=dict)
    most_seconds: Mapping[tuple[int, ...], float] = dataclasses.field(default_factory=dict)  # in bfloat16
    most_memory: float = 1.5  # times the inputs, outputs and gradients
    most_bytes_per_update: float | None = None  # beyond inputs, outputs and gradients
    forward: "Target | None" = None  # for forward alone, in a case that has a backward
    variants: Mapping[str, float] = dataclasses.field(default_factory=dict)  # their geometric means
    # Speed over only those peers whose names start with the key.
    against: "Mapping[str, Target]" = dataclasses.field(default_factory=dict)
    graphs_only: bool = False  # whether the eager times are merely reported


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    axes: str
    shapes: Mapping[str, Sequence[tuple[int, ...]]]  # for each device type
    tiny_shape: tuple[int, ...]  # for dry runs
    largest_random_shape: tuple[int, ...]
    build: Callable[[Setting], Contest]
    targets: Mapping[str, Target]  # for each device type
    ops: Sequence[str] = ()  # whose kernels it runs; a change to one outdates its rows
    compiles: bool = False  # whether its peers take long to compile
    # With many slow peers: five rounds, and their forward alone is timed only if a target needs it.
    brief: bool = False
    make_possible: Callable[[tuple[int, ...]], tuple[int, ...]] = tuple  # mends a random shape
    notes: Mapping[str, str] = dataclasses.field(default_factory=dict)  # printed under a device type's rows


def differentiated(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    d_out: Tensor,
    parameters: Sequence[Tensor] = (),
) -> Contender:
    """A contender that calls `function(*inputs)`, with gradients for `inputs` and `parameters`."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    leaves = (*inputs, *parameters)

    def forward() -> Tensor:
        with torch.no_grad():
            return function(*inputs)

    def train() -> Sequence[Tensor]:
        return torch.autograd.grad(function(*inputs), leaves, d_out)

    return Contender(forward, train, lambda: [forward(), *train()])


def compiled(function: Callable[..., Any], dynamic: bool = False) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=dynamic)


def autocast(setting: Setting) -> torch.autocast:
    """Mixed precision in the row's dtype. Its cache of cast weights would outlive a graph's capture."""
    enabled = setting.dtype != torch.float32
    return torch.autocast(setting.device.type, setting.dtype, enabled, cache_enabled=False)


def require_memory(needed_bytes: float, device: torch.device, most: float = _MOST_PEER_BYTES) -> None:
    if device.type == "cpu" and needed_bytes > most:
        raise MemoryError(f"it would need about {needed_bytes / 1e9:.1f} GB of {most / 1e9} allowed")
