"""The user's series: checked, then packed end to end, a bounded number at a time."""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

Series = Iterable[Any]
"""An array (series, length), or any number of one-dimensional arrays, tensors, lists or pandas series."""

# 32 MB of float64. The limit on series bounds the tables of windows and rates.
PACK_POINTS = 2**22
PACK_SERIES = 2**13


@dataclass(frozen=True)
class Pack:
    """The series `rows`, in float64 with NaN for what is missing. Each ends just before its `ends`."""

    rows: slice
    values: np.ndarray
    ends: np.ndarray
    lengths: np.ndarray


def as_arrays(series: Series, name: str = "series") -> list[np.ndarray]:
    """One array for each series, sharing the caller's memory where that is possible."""
    if isinstance(series, pd.DataFrame | dict | str) or not isinstance(series, Iterable):
        raise TypeError(f"{name} is a {type(series).__name__}; expected a list of series or a 2-D array")
    if isinstance(series, torch.Tensor):
        series = _to_numpy(series)
    arrays = [_to_numpy(one) for one in series]
    for index, array in enumerate(arrays):
        if array.ndim != 1:
            raise ValueError(
                f"{name}[{index}] has shape {array.shape}; expected one dimension. "
                "A single series goes in a list"
            )
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name}[{index}] has dtype {array.dtype}; expected real numbers")
    return arrays


def as_count(name: str, value: Any) -> int:
    """Check that `value` is a whole number above zero."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} is {value!r}; expected a whole number of at least 1")
    return operator.index(value)


def packs(arrays: list[np.ndarray], reach: int) -> Iterator[Pack]:
    """Pack the last `reach` points of each series. An infinity counts as missing."""
    lengths = np.array([min(len(array), reach) for array in arrays], dtype=np.int64)
    start = 0
    while start < len(arrays):
        ends = lengths[start : start + PACK_SERIES].cumsum()
        count = max(1, int((ends <= PACK_POINTS).sum()))
        rows = slice(start, start + count)
        values = np.concatenate([array[-reach:] for array in arrays[rows]], dtype=np.float64)
        values[np.isinf(values)] = np.nan
        yield Pack(rows, values, ends[:count], lengths[rows])
        start += count


def _to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.float64), np.nan)
    return np.asarray(values)
