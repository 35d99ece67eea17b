"""What Mamba layers keep between calls during generation."""

import dataclasses
from typing import Any

import torch
from torch import Tensor


@dataclasses.dataclass
class InferenceParams:
    """The states of all layers during generation. The caller advances `seqlen_offset`."""

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[int, Any] = dataclasses.field(default_factory=dict)
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        """Make the next call start a new sequence."""
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


def remember_inputs(conv_state: Tensor, x: Tensor, seq_idx: Tensor | None, resume: bool) -> None:
    """Shift `x` into `conv_state`, which keeps only inputs of the last sequence in each row."""
    width = conv_state.shape[2]
    earlier = conv_state if resume else torch.zeros_like(conv_state)
    inputs = torch.cat([earlier, x[..., -width:].to(conv_state.dtype)], 2)[..., -width:]
    if seq_idx is not None and x.shape[2] > 0:
        ids = torch.cat([seq_idx[:, :1].expand(-1, width), seq_idx[:, -width:]], 1)[:, None, -width:]
        inputs = inputs.where((ids == ids[..., -1:]) & (ids >= 0), 0)
    conv_state.copy_(inputs)
