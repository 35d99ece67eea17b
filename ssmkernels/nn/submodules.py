"""Using a submodule's weights directly where that is the same as calling it.

Fused paths read weights, which would skip a LoRA adapter, a quantised replacement, a pruning mask or a hook.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ssmkernels.nn.linear import Linear
from ssmkernels.ops.linear import linear, linear_parts

_PLAIN_TYPES = (nn.Linear, Linear, nn.Conv1d)


def is_plain(module: nn.Module) -> bool:
    """Whether calling `module` does nothing but apply its own dense weight and bias."""
    return (
        type(module) in _PLAIN_TYPES
        and is_unhooked(module)
        # Quantised and sharded weights are subclasses, but so are the stand-ins that export traces with.
        and (type(module.weight) in (nn.Parameter, Tensor) or torch.compiler.is_exporting())
    )


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's `forward` and nothing else."""
    return (
        "forward" not in module.__dict__
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
    )


def check_dtype(name: str, x: Tensor, module: nn.Module) -> None:
    """Check that the linear layer `module` can take the dtype of `x`. One that is not plain may cast it."""
    if not is_plain(module) or x.is_meta or x.dtype == module.weight.dtype:
        return
    if not torch.is_autocast_enabled(x.device.type) or torch.float64 in (x.dtype, module.weight.dtype):
        raise TypeError(f"{name} has dtype {x.dtype}; expected {module.weight.dtype}, that of the weights")


def project(module: nn.Linear, x: Tensor) -> Tensor:
    """`module(x)`."""
    return linear(x, module.weight, module.bias) if is_plain(module) else module(x)


def project_parts(module: nn.Linear, x: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    """`module(x).split(sizes, -1)`."""
    if is_plain(module):
        return linear_parts(x, module.weight, module.bias, sizes)
    return module(x).split(sizes, -1)
