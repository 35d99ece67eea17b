"""`mamba_ssm.modules.block` in plain PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ssmkernels.compat.norms import RMSNorm, layer_norm_fn


class Block(nn.Module):
    """A pre-norm residual block that leaves its last addition to the next block.

    Each `*_cls` is called with `dim`; `mlp_cls=nn.Identity` means no MLP. `fused_add_norm` works in single
    precision and keeps the input's dtype. Without it the sum is cast to the norm's dtype.
    """

    def __init__(
        self,
        dim: int,
        mixer_cls: Callable[[int], Any],
        mlp_cls: Callable[[int], Any],
        norm_cls: Callable[[int], Any] = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__()
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.norm, self.mixer, self.mlp = norm_cls(dim), mixer_cls(dim), None
        if mlp_cls is not nn.Identity:
            self.norm2, self.mlp = norm_cls(dim), mlp_cls(dim)
        if fused_add_norm and not isinstance(self.norm, nn.LayerNorm | RMSNorm):
            raise TypeError(
                f"norm_cls gives a {type(self.norm).__name__}; with fused_add_norm, expected "
                "torch.nn.LayerNorm or mamba_ssm's RMSNorm"
            )

    def forward(
        self,
        hidden_states: Tensor,
        residual: Tensor | None = None,
        inference_params: Any = None,
        **mixer_kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        """Takes and gives the last branch's output, and the residual stream that it has yet to join."""
        branch, residual = self._add_and_normalise(self.norm, hidden_states, residual)
        branch = self.mixer(branch, inference_params=inference_params, **mixer_kwargs)
        if self.mlp is None:
            return branch, residual
        branch, residual = self._add_and_normalise(self.norm2, branch, residual)
        return self.mlp(branch), residual

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> Any:
        return self.mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)

    def _add_and_normalise(self, norm: Any, branch: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.fused_add_norm:
            return layer_norm_fn(
                branch,
                norm.weight,
                norm.bias,
                residual,
                eps=norm.eps,
                prenorm=True,
                residual_in_fp32=self.residual_in_fp32,
                is_rms_norm=isinstance(norm, RMSNorm),
            )
        total = branch if residual is None else branch + residual
        return norm(total.to(norm.weight.dtype)), total.float() if self.residual_in_fp32 else total
