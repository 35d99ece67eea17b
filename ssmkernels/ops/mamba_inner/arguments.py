"""Checking the arguments of `mamba_inner_fn` that the ops inside it do not see, or know by another name."""

from torch import Tensor

from ssmkernels.ops.checks import FLOATS, FLOATS_OR_COMPLEX, check_shape, check_tensor


def check_arguments(
    xz: Tensor,
    conv1d_weight: Tensor,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    A: Tensor,
    B: Tensor | None,
    C: Tensor | None,
    checkpoint_lvl: int,
    **vectors: Tensor | None,
) -> None:
    check_tensor("xz", xz, FLOATS)
    if xz.ndim != 3 or xz.shape[1] % 2:
        raise ValueError(f"xz has shape {tuple(xz.shape)}; expected (batch, 2 · channels, length)")
    channels, device = xz.shape[1] // 2, xz.device

    def check(name: str, tensor: Tensor, *sizes: int | str) -> None:
        """A size that is a word can be anything."""
        check_tensor(name, tensor, FLOATS_OR_COMPLEX if name == "A" else FLOATS, device)
        if tensor.ndim != len(sizes) or not all(
            isinstance(size, str) or size == actual for size, actual in zip(sizes, tensor.shape, strict=True)
        ):
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}; expected ({', '.join(map(str, sizes))})"
            )

    check("conv1d_weight", conv1d_weight, channels, 1, "taps")
    if conv1d_weight.shape[2] == 0:
        raise ValueError(f"conv1d_weight has shape {tuple(conv1d_weight.shape)}; expected at least one tap")
    check("A", A, channels, "state")
    check("delta_proj_weight", delta_proj_weight, channels, "rank")
    check("out_proj_weight", out_proj_weight, "features", channels)
    state = A.shape[1]
    width = 2 * state if A.is_complex() else state
    rows = delta_proj_weight.shape[1] + (width if B is None else 0) + (width if C is None else 0)
    check("x_proj_weight", x_proj_weight, rows, channels)
    lengths = {
        "conv1d_bias": channels,
        "out_proj_bias": out_proj_weight.shape[0],
        "B_proj_bias": width,
        "C_proj_bias": width,
        "b_rms_weight": state,
        "c_rms_weight": state,
        "dt_rms_weight": channels,
    }
    for name, vector in vectors.items():
        if vector is not None:
            check_tensor(name, vector, FLOATS, device)
            check_shape(name, vector, (lengths[name],))
    for name, given, norm in ("B", B, "b_rms_weight"), ("C", C, "c_rms_weight"):
        if vectors[norm] is not None and A.is_complex():
            raise ValueError(f"{norm} is given, but A is complex; expected None")
        if vectors[norm] is not None and given is not None:
            check_tensor(name, given, FLOATS, device)
            if given.ndim < 2 or given.shape[-1 if given.ndim == 2 else -2] != state:
                raise ValueError(f"{name} has shape {tuple(given.shape)}; expected a state axis of {state}")
    if checkpoint_lvl not in (0, 1):
        raise ValueError(f"checkpoint_lvl is {checkpoint_lvl!r}; expected 0 or 1")
