"""States kept in a pool, of which each row of a batch names its slot.

A negative index is padding: the row's output is zero and no slot changes. An index past the pool, or one that
repeats, raises on a CPU. On a GPU that would mean waiting for the device, so the former gives a row of NaN
and changes no slot, and the latter leaves its rows and its slot undefined.
"""

import torch
from torch import Tensor

from ssmkernels.ops.operators import is_traced


def check_slots(name: str, indices: Tensor | None, slots: int) -> None:
    """Check the values of indices that are on the host."""
    if indices is None or not indices.is_cpu or is_traced(indices):
        return
    seen = set()
    for slot in indices.tolist():
        if slot >= slots:
            raise ValueError(f"{name} holds {slot}; expected indices below the pool's {slots} slots")
        if slot >= 0 and slot in seen:
            raise ValueError(f"{name} holds {slot} twice; expected a slot of its own for each row")
        seen.add(slot)


def read_rows(state: Tensor, indices: Tensor | None) -> Tensor:
    """A copy of each row's state, in plain PyTorch."""
    if indices is None:
        return state.clone()
    return _with_spare_slot(state)[_slots_or_spare(state, indices)]


def write_rows(state: Tensor, indices: Tensor | None, rows: Tensor) -> None:
    """The reverse of `read_rows`."""
    if indices is not None:
        slots = _slots_or_spare(state, indices)
        rows = _with_spare_slot(state).index_copy(0, slots, rows.to(state.dtype))[:-1]
    state.copy_(rows)


def blank_rows_without_slot(out: Tensor, state: Tensor, indices: Tensor | None) -> Tensor:
    if indices is None:
        return out
    slots = indices.long().reshape(-1, *[1] * (out.ndim - 1))
    return out.masked_fill(slots < 0, 0).masked_fill(slots >= state.shape[0], torch.nan)


def _with_spare_slot(state: Tensor) -> Tensor:
    return torch.cat([state, state.new_zeros(1, *state.shape[1:])])


def _slots_or_spare(state: Tensor, indices: Tensor) -> Tensor:
    slots, spare = indices.long(), state.shape[0]
    return slots.masked_fill((slots < 0) | (slots >= spare), spare)
