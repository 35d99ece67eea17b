"""A linear layer on the faster of torch's two CPU libraries."""

import torch
from torch import Tensor

from ssmkernels.ops.linear import linear


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
