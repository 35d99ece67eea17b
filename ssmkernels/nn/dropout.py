"""Dropout with a cheaper mask on the CPU, where torch draws a random double for each element in turn."""

import torch
from torch import Tensor

from ssmkernels.ops.operators import is_traced

_LEVELS = 2**16


class Dropout(torch.nn.Dropout):
    """`torch.nn.Dropout` from torch's generator, with each 64-bit draw deciding four elements on the CPU.

    The rate is then rounded to a multiple of 2^-16, and the scale matches the rounded rate.
    """

    def forward(self, input: Tensor) -> Tensor:
        dropped = round(self.p * _LEVELS)
        if not (self.training and input.is_cpu and 0 < dropped < _LEVELS) or self.inplace or is_traced(input):
            return super().forward(input)
        count = input.numel()
        words = torch.empty((count + 3) // 4, dtype=torch.int64, device="cpu").random_(-(2**63), None)
        kept = words.view(torch.int16)[:count].view(input.shape).ge_(dropped - _LEVELS // 2)
        return input * kept.to(input.dtype).mul_(_LEVELS / (_LEVELS - dropped))
