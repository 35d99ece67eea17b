"""What a benchmark case provides: contenders that compute the same thing, and the targets for ours."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

OURS = "ssmkernels"


class Setting(NamedTuple):
    """One row of a benchmark table."""

    shape: tuple[int, ...]
    device: torch.device
    dtype: torch.dtype


@dataclasses.dataclass
class Contender:
    """One implementation, ready to run on the row's data."""

    forward: Callable[[], Any]
    train: Callable[[], Any]  # forward with backward
    results: Callable[[], Sequence[Tensor]]  # outputs and gradients, in a layout common to all contenders
    wait: Callable[[Any], Any] | None = None  # for work that is not on torch's stream
    graphed: Callable[[], Callable[[], Any]] | None = None  # for a contender that captures its own CUDA graph


@dataclasses.dataclass
class Contest:
    """Contenders are built on demand, so that a missing or oversized peer costs only its own entry."""

    contenders: Mapping[str, Callable[[], Contender]]
    moved_bytes: int | None = None  # the least memory traffic of forward with backward, if that is the limit
    tensor_bytes: int | None = None  # inputs, outputs and gradients


@dataclasses.dataclass(frozen=True)
class Target:
    """Forward with backward against the fastest peer: the geometric mean, and the least for any shape."""

    mean: float
    each: float | None = None
    most_over_products: float | None = None
    bandwidth_share: Mapping[tuple[int, ...], float] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    axes: str
    shapes: Mapping[str, Sequence[tuple[int, ...]]]  # for each device type
    tiny_shape: tuple[int, ...]  # for dry runs
    largest_random_shape: tuple[int, ...]
    build: Callable[[Setting], Contest]
    targets: Mapping[str, Target]  # for each device type
    compiles: bool = False  # whether its peers take long to compile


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
