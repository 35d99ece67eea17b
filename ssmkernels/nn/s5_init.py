"""Starting values of the S5 layer, drawn from the same distributions as s5-pytorch's."""

import math

import torch
from torch import Tensor

BC_INITS = ("dense", "dense_columns", "complex_normal")

# The standard deviation of a unit normal cut off at ±2. s5-pytorch multiplies by it where LeCun's rule
# divides, and published recipes were tuned with that scale.
_TRUNCATED_STD = 0.87962566103423978


def hippo_modes(state: int, block_count: int) -> tuple[Tensor, Tensor]:
    """Eigenvalues and eigenvectors of `block_count` blocks of HiPPO-LegS's normal part."""
    # On the CPU whatever the default device is: not every device has float64 or an eigensolver.
    roots = torch.sqrt(torch.arange(state // block_count, dtype=torch.float64, device="cpu") + 0.5)
    outer = torch.outer(roots, roots)
    frequencies, vectors = torch.linalg.eigh(-1j * (outer.triu(1) - outer.tril(-1)))
    values = (-0.5 + 1j * frequencies).repeat(block_count)
    device, dtype = torch.get_default_device(), torch.get_default_dtype().to_complex()
    return values.to(device, dtype), torch.block_diag(*[vectors] * block_count).to(device, dtype)


def input_matrix(vectors: Tensor, width: int) -> Tensor:
    """B in the modes' basis, as real pairs (state, width, 2)."""
    state = len(vectors)
    return torch.view_as_real(vectors.mH @ _truncated_normal((state, width), 1 / state).to(vectors.dtype))


def output_matrix(vectors: Tensor, width: int, scheme: str) -> Tensor:
    """One direction's C in the modes' basis, complex (width, state)."""
    state = len(vectors)
    if scheme == "complex_normal":
        return math.sqrt(0.5) * torch.randn(width, state, dtype=vectors.dtype)
    variance = 1 / (width * state) if scheme == "dense" else 0.5 / width
    return torch.view_as_complex(_truncated_normal((width, state, 2), variance)) @ vectors


def log_steps(state: int, smallest: float, largest: float) -> Tensor:
    return torch.empty(state).uniform_(math.log(smallest), math.log(largest))


def _truncated_normal(shape: tuple[int, ...], variance: float) -> Tensor:
    return torch.nn.init.trunc_normal_(torch.empty(shape)) * (_TRUNCATED_STD * math.sqrt(variance))
