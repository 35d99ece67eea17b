"""`nn.Mamba` with exact shortcuts for DTMamba's two unusual shapes.

At both, B = W_B u and C = W_C u are much larger than u, and making them is most of the layer's work.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmkernels import selective_scan_fn
from ssmkernels.nn import Mamba
from ssmkernels.nn.submodules import is_plain, project
from ssmkernels.ops.linear import linear

# Folding gains nothing until it saves about three times the multiply-adds that it costs.
_FOLD_RETURN = 3


class ShortcutMamba(Mamba):
    """The same parameters, calls and results as `Mamba`."""

    def forward(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> Tensor:
        self._check_input(hidden_states)
        scan = None if arguments or options else self._shortcut_for(hidden_states)
        if scan is None:
            return super().forward(hidden_states, *arguments, **options)
        x, z = self._project_in(hidden_states)
        u = self._convolve(x, None, None)
        W_low_rank, W_B, W_C = self.x_proj.weight.split([self.dt_rank, self.d_state, self.d_state])
        delta = linear(linear(u.mT, W_low_rank), self.dt_proj.weight).mT
        return project(self.out_proj, scan(u, delta, z, W_B, W_C).mT)

    def _shortcut_for(self, hidden_states: Tensor) -> Callable[..., Tensor] | None:
        if not (is_plain(self.x_proj) and is_plain(self.dt_proj)):
            return None
        rows, length, _ = hidden_states.shape
        channels, state = self.d_inner, self.d_state
        if channels == 1:
            return self._scan_one_channel
        # A GPU is bound by launches at these sizes, and folding adds some.
        if hidden_states.is_cpu and length == 1:
            pays = rows * (2 * state - channels) >= _FOLD_RETURN * state * channels
            return self._scan_one_token if pays else None
        return None

    def _scan_one_token(self, u: Tensor, delta: Tensor, z: Tensor, W_B: Tensor, W_C: Tensor) -> Tensor:
        """Only ⟨B, C⟩ matters at length 1, and it is ⟨u, W_Bᵀ W_C u⟩ with the matrices folded in advance."""
        folded = linear(u.mT, W_B.T @ W_C).mT
        # Any rates would do. These give A_log its gradient of zero.
        A = self.rates()[:, :1].expand(-1, self.d_inner)
        return selective_scan_fn(u, delta, A, u, folded, self.D, z, self.dt_proj.bias, delta_softplus=True)

    def _scan_one_channel(self, u: Tensor, delta: Tensor, z: Tensor, W_B: Tensor, W_C: Tensor) -> Tensor:
        """With a scalar u, y = u · (scan(u²) + D), for a scan whose B and C are W_B and W_C at every step.

        All rows share those, so they become the channels of one sequence, which is what the kernels are
        tuned for.
        """
        rows, _, length = u.shape
        wide = u.to(torch.promote_types(u.dtype, torch.float32))  # The square could overflow float16.
        scanned = selective_scan_fn(
            wide.square().transpose(0, 1),
            delta.transpose(0, 1),
            self.rates().expand(rows, -1),
            W_B.expand(1, -1, length),
            W_C.expand(1, -1, length),
            delta_bias=self.dt_proj.bias.expand(rows),
            delta_softplus=True,
        ).transpose(0, 1)
        return (wide * (scanned + self.D) * F.silu(z)).to(u.dtype)
