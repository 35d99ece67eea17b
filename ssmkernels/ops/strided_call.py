"""Calling a C++ kernel whose struct holds sizes and then tensors, each a `Strided` of csrc/cpu/strided.h."""

from collections.abc import Sequence

from torch import Tensor

from ssmkernels.backends.cpu import DTYPE_CODES, addresses, call

_FIELDS = 6  # a pointer, a dtype and four strides


def sequence_fields(tensor: Tensor | None) -> tuple[int, ...]:
    """The `Strided` of a tensor with three axes. One with two gains a leading axis."""
    if tensor is None:
        return (0,) * _FIELDS
    return tensor.data_ptr(), DTYPE_CODES[tensor.dtype], *(0, *tensor.stride())[-3:], 0


class StridedCall:
    """A call with everything fixed but its tensors' addresses."""

    def __init__(
        self,
        name: str,
        sizes: Sequence[int],
        tensors: Sequence[Tensor | None],
        strides: Sequence[Sequence[int]],
    ) -> None:
        self._name, self._fields, self._first = name, list(sizes), len(sizes)
        for tensor, its_strides in zip(tensors, strides, strict=True):
            dtype = DTYPE_CODES[tensor.dtype] if tensor is not None and tensor.is_floating_point() else 0
            self._fields += (0, dtype, *its_strides, 0, 0, 0, 0)[:_FIELDS]

    def __call__(self, *tensors: Tensor | None) -> None:
        fields = self._fields.copy()
        fields[self._first :: _FIELDS] = addresses(tensors)
        call(self._name, *fields)
