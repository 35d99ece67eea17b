"""One step of Mamba's selective scan, for decoding."""

from torch import Tensor

from ssmkernels import backends
from ssmkernels.ops.in_place import InPlaceOp, deciding_tensor
from ssmkernels.ops.selective_state_update import reference
from ssmkernels.ops.selective_state_update.problem import Problem, allocate, check

_OP = InPlaceOp("selective_state_update", Problem, check, allocate)


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """Move `state` on by one token, in place. There is no backward pass: one that reaches the result raises.

        Δ = dt + dt_bias, then softplus if asked
        state ← exp(Δ · A) · state + Δ · x · B
        out = (Σ C · state + D · x) · silu(z)

    Each tensor has any floating dtype and any strides. `channels` is one axis, or two: (heads, head width).

    Args:
        state: (batch, channels, state), or (slots, channels, state) with `state_batch_indices`.
        x, dt, z: (batch, channels).
        A: (channels, state).
        B, C: both (batch, state), or both (batch, groups, state). Consecutive heads, or channels if there are
            no heads, share a group.
        D, dt_bias: (channels,).
        dt_softplus: whether Δ passes through softplus.
        state_batch_indices: integers (batch,), each row's own slot of `state`. A negative one gives a row of
            zeros and changes no slot.

    Returns:
        out, with the shape and dtype of `x`.
    """
    problem = Problem(state, x, dt, A, B, C, D, z, dt_bias, state_batch_indices, bool(dt_softplus))
    kernels = _OP.check(problem)
    backend = backends.choose("selective_state_update", deciding_tensor(state, x))
    return reference.update(problem) if backend == "reference" else _OP.run(problem, backend, kernels)
