"""Argument checks shared by all ops. Each error names the argument, what it was and what was expected."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
FLOATS_OR_COMPLEX = (*FLOATS, torch.complex64, torch.complex128)
INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


def check_tensor(
    name: str, value: object, dtypes: Collection[torch.dtype], device: torch.device | None = None
) -> None:
    """Check that `value` is a dense tensor of one of `dtypes`, on `device` if that is given."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; expected one of {', '.join(map(str, dtypes))}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; expected a dense one")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; expected {device}, where the input is")


def check_shape(name: str, tensor: torch.Tensor, *shapes: Sequence[int]) -> None:
    """Check that `tensor` has one of `shapes`."""
    for shape in shapes:
        # Ranks first: under torch.compile, comparing unrelated sizes would guard on them.
        if tensor.ndim == len(shape) and tensor.shape == shape:
            return
    expected = " or ".join(str(tuple(shape)) for shape in shapes)
    raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {expected}")


def check_traced_dtypes(problem: Any, any_precision: Collection[str] = ()) -> None:
    """Check that a traced program's tensors are float32, or for those named any dtype of the kernels.

    A gradient must have the dtype that the program gave its argument, so none may be converted.
    """
    for name, value in zip(problem._fields, problem, strict=True):
        if isinstance(value, torch.Tensor):
            check_tensor(name, value, FLOATS[:3] if name in any_precision else FLOATS[:1])


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Check that `value` is one of the strings `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")
