"""The S5 layer, with the constructor, calls and `state_dict` of s5-pytorch."""

from typing import Any

import torch
from torch import Tensor, nn

from ssmkernels.nn import s5_init
from ssmkernels.nn.precision import PreciseModes
from ssmkernels.ops.checks import FLOATS, FLOATS_OR_COMPLEX, check_choice, check_shape, check_tensor
from ssmkernels.ops.linear import linear
from ssmkernels.ops.s5_scan import s5_scan


class S5(nn.Module):
    """A diagonal state-space layer whose step size may change with every token.

        Δ[t] = step_scale[t] · exp(log_step)
        h[t] = exp(Δ[t] Λ) · h[t-1] + (exp(Δ[t] Λ) - 1) / Λ · (B u[t])
        y[t] = Re(C h[t]) + D · u[t]

    Casting the layer to a real dtype keeps Λ and C complex. They and log_step stay in single precision
    when the rest becomes half.

    Args:
        width: features of the input and the output.
        state_width: complex modes; `width` if not given.
        block_count: how many HiPPO blocks the modes start as.
        dt_min, dt_max: the range of the initial step sizes.
        bidir: whether C also reads a scan from right to left.
        bcInit: "dense" (the default), "dense_columns" or "complex_normal".
        factor_rank, liquid, degree: s5-pytorch's variants, which are refused.
    """

    def __init__(
        self,
        width: int,
        state_width: int | None = None,
        factor_rank: int | None = None,
        block_count: int = 1,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        liquid: bool = False,
        degree: int = 1,
        bidir: bool = False,
        bcInit: str | None = None,
    ) -> None:
        super().__init__()
        for name, value, plain in (
            ("factor_rank", factor_rank, None),
            ("liquid", liquid, False),
            ("degree", degree, 1),
        ):
            if value != plain:
                raise NotImplementedError(f"{name} is {value!r}; ssmkernels' S5 supports only {name}={plain}")
        state_width = state_width or width
        if min(width, state_width) < 1:
            raise ValueError(
                f"width and state_width are {width} and {state_width}; expected positive numbers"
            )
        if block_count < 1 or state_width % block_count:
            raise ValueError(
                f"block_count is {block_count}; expected a divisor of state_width, {state_width}"
            )
        if not 0 < dt_min <= dt_max:
            raise ValueError(f"dt_min and dt_max are {dt_min} and {dt_max}; expected 0 < dt_min <= dt_max")
        bcInit = bcInit or "dense"
        check_choice("bcInit", bcInit, s5_init.BC_INITS)
        self.width = width
        self.seq = S5Core(width, state_width, block_count, (dt_min, dt_max), bidir, bcInit)

    def forward(
        self,
        signal: Tensor,
        step_scale: Tensor | float = 1.0,
        state: Tensor | None = None,
        return_state: bool = False,
        *,
        seq_idx: Tensor | None = None,
    ) -> Any:
        """Map `signal` (batch, length, width) to the same shape. `return_state` adds the last state.

        `step_scale` is a number, (batch,) or (batch, length). `state` is complex (batch, state_width), the
        state before the first token. The state restarts wherever `seq_idx` (batch, length) changes.
        """
        check_tensor("signal", signal, FLOATS)
        if signal.ndim != 3 or signal.shape[-1] != self.width:
            raise ValueError(
                f"signal has shape {tuple(signal.shape)}; expected (batch, length, {self.width})"
            )
        return self.seq(signal, step_scale, state, return_state, seq_idx)

    def initial_state(self, batch_size: int | None = None) -> Tensor:
        """The zero state: (batch_size, state_width), or (state_width,) for `seq.forward_rnn`."""
        Lambda = self.seq.Lambda
        return Lambda.new_zeros(Lambda.shape if batch_size is None else (batch_size, *Lambda.shape))

    def step(
        self, signal: Tensor, state: Tensor | None, step_scale: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Advance by one token, `signal` (batch, width). Returns its output and the new state."""
        if signal.ndim != 2:
            raise ValueError(f"signal has shape {tuple(signal.shape)}; expected (batch, {self.width})")
        out, state = self.forward(signal[:, None], step_scale, state, return_state=True)
        return out[:, 0], state


class S5Core(PreciseModes):
    """The layer's parameters and its three stages. A model may call the stages itself, to share one scan."""

    precise = ("log_step",)

    def __init__(
        self,
        width: int,
        state: int,
        block_count: int,
        step_range: tuple[float, float],
        bidir: bool,
        scheme: str,
    ) -> None:
        super().__init__()
        self.bidir = bidir
        self.direction = "both" if bidir else "forward"
        values, vectors = s5_init.hippo_modes(state, block_count)
        self.Lambda = nn.Parameter(values)
        self.B = nn.Parameter(s5_init.input_matrix(vectors, width))
        self.C = nn.Parameter(
            torch.cat([s5_init.output_matrix(vectors, width, scheme) for _ in range(1 + bidir)], 1)
        )
        self.D = nn.Parameter(torch.rand(width))
        self.log_step = nn.Parameter(s5_init.log_steps(state, *step_range))

    def project(self, signal: Tensor) -> Tensor:
        """B·u by one real product: (..., width) to (..., state, 2)."""
        x = linear(signal, self.B.transpose(1, 2).flatten(0, 1)).unflatten(-1, (-1, 2))
        # The scan's states take this dtype, and they can pass float16's range where the output does not.
        return x.float() if x.dtype == torch.float16 else x

    def read_out(self, states: Tensor, signal: Tensor) -> Tensor:
        """Re(C·h) + D·u by one real product, for `states` (batch, length, [directions], state, 2)."""
        weight = torch.view_as_real(self.C.conj_physical()).flatten(1).to(states.dtype)
        device = states.device.type
        if states.is_meta or not torch.is_autocast_enabled(device):
            out = linear(states.flatten(2), weight).to(self.D.dtype)
        else:
            dtype = torch.get_autocast_dtype(device)
            with torch.autocast(device, enabled=False):  # It would undo the widening in `project`.
                out = linear(states.flatten(2), weight).to(dtype)
        return torch.addcmul(out, self.D.to(out.dtype), signal.to(out.dtype))

    def forward(
        self,
        signal: Tensor,
        step_scale: Tensor | float,
        state: Tensor | None,
        return_state: bool,
        seq_idx: Tensor | None = None,
    ) -> Any:
        if self.bidir and (state is not None or return_state):
            raise ValueError("bidir is True; a layer that reads ahead cannot take or return a state")
        if state is not None:
            check_tensor("state", state, FLOATS_OR_COMPLEX, signal.device)
            check_shape("state", state, (signal.shape[0], *self.Lambda.shape))
            state = state.to(self.Lambda.dtype)
        result = s5_scan(
            self.project(signal),
            self.Lambda,
            self.log_step.exp(),
            step_scale,
            direction=self.direction,
            initial_state=state,
            return_last_state=return_state,
            seq_idx=seq_idx,
        )
        if return_state:
            return self.read_out(result[0], signal), result[1]
        return self.read_out(result, signal)

    def forward_rnn(
        self, signal: Tensor, prev_state: Tensor, step_scale: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """One token with no batch axis: `signal` (width,) and `prev_state` (state_width,)."""
        out, state = self.forward(signal[None, None], step_scale, prev_state[None], True)
        return out[0, 0], state[0]
