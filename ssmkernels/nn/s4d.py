"""The S4D layer, with the constructor, calls and `state_dict` of the s4 repository's minimal one."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ssmkernels.nn.precision import PreciseModes
from ssmkernels.nn.submodules import check_dtype, is_plain, is_unhooked
from ssmkernels.ops.checks import FLOATS, check_tensor
from ssmkernels.ops.linear import linear
from ssmkernels.ops.modes import check_complex
from ssmkernels.ops.s4d_conv import s4d_conv
from ssmkernels.ops.s4d_kernel import s4d_kernel
from ssmkernels.ops.skip_and_gate import working_dtype


class S4D(nn.Module):
    """A long convolution whose filter comes from diagonal modes, followed by a gated mixing of channels.

        out = GLU(output_linear(dropout(GELU(K ∗ u + D · u))))

    Args:
        d_model: channels of the input and the output.
        d_state: real dimensions of each channel's state. Half as many complex modes are stored.
        dropout: the chance that training drops a whole channel of a row.
        transposed: whether inputs are (batch, d_model, length), and not (batch, length, d_model).
        kernel_args: `dt_min`, `dt_max` and `lr`, for `S4DKernel`.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 64,
        dropout: float = 0.0,
        transposed: bool = True,
        **kernel_args: Any,
    ) -> None:
        super().__init__()
        if d_model < 1 or d_state < 2:
            raise ValueError(f"d_model and d_state are {d_model} and {d_state}; expected at least 1 and 2")
        self.h, self.n, self.d_output, self.transposed = d_model, d_state, d_model, transposed
        self.D = nn.Parameter(torch.randn(d_model))
        self.kernel = S4DKernel(d_model, N=d_state, **kernel_args)
        self.activation = nn.GELU()
        self.dropout = nn.Dropout1d(dropout) if dropout else nn.Identity()
        self.output_linear = nn.Sequential(nn.Conv1d(d_model, 2 * d_model, 1), nn.GLU(dim=-2))

    def forward(
        self, u: Tensor, *, rate: Tensor | float | None = None, state: Tensor | None = None, **ignored: Any
    ) -> tuple[Tensor, Any]:
        """Map `u` to the same shape. Returns that and the state after it, or None if no state was given.

        `rate` multiplies the step sizes: a number, or (batch,). Data sampled twice as often takes 0.5.
        """
        check_tensor("u", u, FLOATS)
        if u.ndim != 3 or u.shape[1 if self.transposed else 2] != self.h:
            expected = f"(batch, {self.h}, length)" if self.transposed else f"(batch, length, {self.h})"
            raise ValueError(f"u has shape {tuple(u.shape)}; expected {expected}")
        y, state = self._run(u if self.transposed else u.mT, rate, state)
        return y if self.transposed else y.mT, state

    def default_state(self, batch_size: int) -> Tensor:
        """The zero state, complex (batch_size, d_model, d_state // 2)."""
        C = self.kernel.C
        return torch.view_as_complex(C.new_zeros(batch_size, *C.shape, dtype=working_dtype(C)))

    def step(
        self, u: Tensor, state: Tensor | None = None, rate: Tensor | float | None = None
    ) -> tuple[Tensor, Tensor]:
        """Advance by one sample, `u` (batch, d_model). Returns its output and the new state."""
        check_tensor("u", u, FLOATS)
        if u.ndim != 2 or u.shape[1] != self.h:
            raise ValueError(f"u has shape {tuple(u.shape)}; expected (batch, {self.h})")
        y, new_state = self._run(
            u[..., None], rate, self.default_state(u.shape[0]) if state is None else state
        )
        return y[..., 0], new_state

    def _run(self, u: Tensor, rate: Tensor | float | None, state: Tensor | None) -> tuple[Tensor, Any]:
        convolution = self._own_convolution()
        if convolution is not None:
            check_dtype("u", u, convolution)
        stateful = state is not None
        if state is not None:
            check_complex("state", state, (u.shape[0], *self.kernel.C.shape), u.device)
        y = s4d_conv(
            u, *self.kernel.modes(), rate=rate, skip=self.D, initial_state=state, return_last_state=stateful
        )
        y, state = (y[0], torch.view_as_complex(y[1])) if stateful else (y, None)
        return self._mix(self.dropout(self.activation(y)), convolution), state

    def _own_convolution(self) -> Any:
        """The 1×1 convolution, or None if `output_linear` has been replaced, changed or hooked."""
        mixer = self.output_linear
        if type(mixer) is not nn.Sequential or len(mixer) != 2 or not is_unhooked(mixer):
            return None
        first = mixer[0]
        if not isinstance(first, nn.Conv1d) or not is_plain(first):
            return None
        is_pointwise = first.kernel_size == first.stride == (1,) and first.padding == (0,)
        return first if is_pointwise and first.groups == 1 else None

    def _mix(self, y: Tensor, convolution: Any) -> Tensor:
        # A convolution would transpose channel-last data, is slow for one sample, and refuses none at all.
        if convolution is not None and y.mT.is_contiguous():
            return self.output_linear[1](linear(y.mT, convolution.weight[..., 0], convolution.bias).mT)
        return self.output_linear(y)


class S4DKernel(PreciseModes):
    """The modes of each channel, which start as S4D-Lin's, and the filter that they give.

    Args:
        d_model: channels.
        N: real dimensions of each channel's state.
        dt_min, dt_max: the range of the initial step sizes.
        lr: a learning rate for the steps and modes, which carry it and a weight decay of 0 in their `_optim`
            attribute for a trainer to find. With 0 they are buffers.
    """

    precise = ("log_dt", "log_A_real", "A_imag")
    log_dt: Tensor
    log_A_real: Tensor
    A_imag: Tensor

    def __init__(
        self, d_model: int, N: int = 64, dt_min: float = 0.001, dt_max: float = 0.1, lr: float | None = None
    ) -> None:
        super().__init__()
        if not 0 < dt_min <= dt_max:
            raise ValueError(f"dt_min and dt_max are {dt_min} and {dt_max}; expected 0 < dt_min <= dt_max")
        shape = (d_model, N // 2)
        log_dt = torch.rand(d_model) * (math.log(dt_max) - math.log(dt_min)) + math.log(dt_min)
        self.C = nn.Parameter(torch.view_as_real(torch.randn(shape, dtype=torch.complex64)).to(log_dt.dtype))
        self._register_dynamics("log_dt", log_dt, lr)
        self._register_dynamics("log_A_real", torch.full(shape, math.log(0.5)), lr)
        self._register_dynamics("A_imag", math.pi * torch.arange(N // 2).repeat(d_model, 1), lr)

    def forward(self, L: int) -> Tensor:
        """The filter, (d_model, L)."""
        return s4d_kernel(*self.modes(), L)

    def modes(self) -> tuple[Tensor, Tensor, Tensor]:
        """A, C and the step as the ops take them. C is doubled, for the conjugate modes."""
        dtype = working_dtype(self.C)
        A = torch.stack([-self.log_A_real.to(dtype).exp(), self.A_imag.to(dtype)], dim=-1)
        return A, 2 * self.C.to(dtype), self.log_dt.to(dtype).exp()

    def _register_dynamics(self, name: str, value: Tensor, lr: float | None) -> None:
        if lr == 0:
            self.register_buffer(name, value)
            return
        parameter: Any = nn.Parameter(value)
        parameter._optim = {"weight_decay": 0.0} | ({} if lr is None else {"lr": lr})
        self.register_parameter(name, parameter)
