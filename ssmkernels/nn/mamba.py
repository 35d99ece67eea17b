"""The Mamba layer, with the constructor, calls and `state_dict` of mamba-ssm."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssmkernels.nn import mamba_shortcuts
from ssmkernels.nn.mamba_cache import remember_inputs
from ssmkernels.nn.mamba_step import decode
from ssmkernels.nn.submodules import check_dtype, is_plain, project, project_parts
from ssmkernels.ops.causal_conv1d import causal_conv1d_fn
from ssmkernels.ops.checks import FLOATS, INTEGERS, check_shape, check_tensor
from ssmkernels.ops.linear import linear
from ssmkernels.ops.mamba_inner.mixer import Mixer, mix


class Mamba(nn.Module):
    """A gated, selective state-space layer on (batch, length, d_model).

        x, z = in_proj(input)
        u = silu(conv1d(x))
        low_rank, B, C = x_proj(u)
        output = out_proj(selective_scan(u, softplus(dt_proj(low_rank)), -exp(A_log), B, C, D, z))

    Args:
        d_model: features of the input and the output.
        d_state: states of each channel.
        d_conv: taps of the convolution.
        expand: channels of the scan, as a multiple of `d_model`.
        dt_rank: width of `low_rank`; "auto" is ⌈d_model / 16⌉.
        dt_min, dt_max, dt_init_floor: the initial step sizes are log-uniform on this range, above that floor.
        dt_init, dt_scale: `dt_proj.weight` starts "random", within ±dt_scale / √dt_rank, or "constant".
        conv_bias, bias: whether `conv1d`, and `in_proj` with `out_proj`, have a bias.
        use_fast_path: has no effect, since every path is fused.
        layer_idx: the layer's key in `InferenceParams.key_value_memory_dict`.
        checkpoint_lvl: with 1, the backward pass recomputes u and the step sizes rather than keep them.
    """

    checkpoint_lvl = 0  # For layers that mamba-ssm pickled.

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        checkpoint_lvl: int = 0,
    ) -> None:
        super().__init__()
        self.d_model, self.d_state, self.d_conv = map(
            _count, ("d_model", "d_state", "d_conv"), (d_model, d_state, d_conv)
        )
        if isinstance(expand, str):  # Python would repeat the string, and read that as a huge number.
            raise ValueError(f"expand is {expand!r}; expected a number")
        self.d_inner = channels = _count("expand × d_model", int(expand * d_model))
        self.dt_rank = _count("dt_rank", math.ceil(d_model / 16) if dt_rank == "auto" else dt_rank)
        if dt_init not in ("random", "constant"):
            raise NotImplementedError(f"dt_init is {dt_init!r}; expected 'random' or 'constant'")
        if min(dt_min, dt_max) <= 0:
            raise ValueError(f"dt_min and dt_max are {dt_min} and {dt_max}; expected positive numbers")
        if checkpoint_lvl not in (0, 1):
            raise ValueError(f"checkpoint_lvl is {checkpoint_lvl!r}; expected 0 or 1")
        self.expand, self.use_fast_path, self.layer_idx = expand, use_fast_path, layer_idx
        self.checkpoint_lvl = checkpoint_lvl

        # Random numbers are drawn in mamba-ssm's order, so that a seed gives the same weights.
        where: Any = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(d_model, 2 * channels, bias, **where)
        self.conv1d = nn.Conv1d(
            channels, channels, d_conv, padding=d_conv - 1, groups=channels, bias=conv_bias, **where
        )
        self.activation, self.act = "silu", nn.SiLU()
        self.x_proj = nn.Linear(channels, self.dt_rank + 2 * d_state, False, **where)
        self.dt_proj = nn.Linear(self.dt_rank, channels, **where)
        self._initialise_steps(dt_init, self.dt_rank**-0.5 * dt_scale, dt_min, dt_max, dt_init_floor)
        rates = torch.arange(1, d_state + 1, dtype=torch.float32, device=device)
        self.A_log = nn.Parameter(rates.repeat(channels, 1).log())
        self.D = nn.Parameter(torch.ones(channels, device=device))
        self.out_proj = nn.Linear(channels, d_model, bias, **where)
        # Training scripts look for these tags.
        self.A_log._no_weight_decay = self.D._no_weight_decay = True  # type: ignore[attr-defined]
        self.dt_proj.bias._no_reinit = True  # type: ignore[attr-defined]

    @torch.no_grad()
    def _initialise_steps(self, scheme: str, bound: float, least: float, most: float, floor: float) -> None:
        weight, bias = self.dt_proj.weight, self.dt_proj.bias
        if scheme == "random":
            weight.uniform_(-bound, bound)
        else:
            weight.fill_(bound)
        log_steps = torch.rand_like(bias) * (math.log(most) - math.log(least)) + math.log(least)
        steps = log_steps.exp().clamp(min=floor)
        bias.copy_(steps + (-torch.expm1(-steps)).log())  # The inverse of softplus.

    def forward(
        self,
        hidden_states: Tensor,
        inference_params: Any = None,
        *,
        seq_idx: Tensor | None = None,
        reverse: bool = False,
    ) -> Tensor:
        """Map `hidden_states` (batch, length, d_model) to the same shape.

        With `inference_params`, the layer continues from its cached states, or from zero if `seqlen_offset`
        is 0, and leaves the new states in the cache. Sequences packed in one row have different values of
        `seq_idx` (batch, length). `reverse` reads from the last token to the first.
        """
        self._check_input(hidden_states)
        if seq_idx is not None:
            check_tensor("seq_idx", seq_idx, INTEGERS, hidden_states.device)
            check_shape("seq_idx", seq_idx, hidden_states.shape[:2])
        if inference_params is None:
            if reverse:
                return self._run(hidden_states.flip(1), None if seq_idx is None else seq_idx.flip(1)).flip(1)
            return self._run(hidden_states, seq_idx)
        if reverse:
            raise ValueError("reverse is True; a layer that reads ahead cannot take inference_params")
        states = self._get_states_from_cache(inference_params, hidden_states.shape[0])
        resume = inference_params.seqlen_offset > 0
        if resume and hidden_states.shape[1] == 1 and seq_idx is None:
            return self.step(hidden_states, *states)[0]
        self._check_states(hidden_states, *states)
        return self._run(hidden_states, seq_idx, states, resume)

    def step(
        self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Advance both states in place by one token, (batch, 1, d_model). Returns its output and them."""
        self._check_input(hidden_states)
        check_shape("hidden_states", hidden_states, (hidden_states.shape[0], 1, self.d_model))
        self._check_states(hidden_states, conv_state, ssm_state)
        # The one-token kernels have no backward pass, and would skip a wrapper around conv1d.
        if self._needs_gradient(hidden_states) or not is_plain(self.conv1d):
            return self._run(hidden_states, None, (conv_state, ssm_state), True), conv_state, ssm_state
        usual_rates = type(self).rates is _USUAL_RATES and "rates" not in self.__dict__
        return decode(self, hidden_states, conv_state, ssm_state, usual_rates), conv_state, ssm_state

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Zero states: (batch_size, d_inner, d_conv) and (batch_size, d_inner, d_state)."""
        weight = self.conv1d.weight
        conv_state = weight.new_zeros(batch_size, self.d_inner, self.d_conv, dtype=dtype)
        return conv_state, conv_state.new_zeros(batch_size, self.d_inner, self.d_state)

    def rates(self) -> Tensor:
        """The scan's A, (d_inner, d_state), in at least single precision. Every path follows an override."""
        A_log = self.A_log
        return -torch.exp(A_log if A_log.itemsize >= 4 else A_log.float())

    def _get_states_from_cache(
        self, inference_params: Any, batch_size: int, initialize_states: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Subclasses of mamba-ssm's layer call this by name."""
        if not hasattr(inference_params, "key_value_memory_dict"):
            raise TypeError(
                f"inference_params is a {type(inference_params).__name__}; expected an InferenceParams"
            )
        if self.layer_idx is None:
            raise ValueError("layer_idx is None; expected the layer's key in inference_params")
        cache = inference_params.key_value_memory_dict
        if self.layer_idx not in cache:
            cache[self.layer_idx] = self.allocate_inference_cache(batch_size, 0)
        elif initialize_states:
            for state in cache[self.layer_idx]:
                state.zero_()
        return cache[self.layer_idx]

    def _needs_gradient(self, hidden_states: Tensor) -> bool:
        return torch.is_grad_enabled() and any(t.requires_grad for t in (hidden_states, *self.parameters()))

    def _check_input(self, hidden_states: Tensor) -> None:
        check_tensor("hidden_states", hidden_states, FLOATS)
        if hidden_states.ndim != 3 or hidden_states.shape[2] != self.d_model:
            raise ValueError(
                f"hidden_states has shape {tuple(hidden_states.shape)}; "
                f"expected (batch, length, {self.d_model})"
            )

    def _check_states(self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor) -> None:
        for name, state, width in (
            ("conv_state", conv_state, self.d_conv),
            ("ssm_state", ssm_state, self.d_state),
        ):
            check_tensor(name, state, FLOATS, hidden_states.device)
            check_shape(name, state, (hidden_states.shape[0], self.d_inner, width))

    def _run(
        self,
        hidden_states: Tensor,
        seq_idx: Tensor | None,
        states: tuple[Tensor, Tensor] | None = None,
        resume: bool = False,
    ) -> Tensor:
        """Starts from `states` if `resume`, and overwrites them. No gradient passes through them."""
        x, z = self._project_in(hidden_states)
        history = initial_state = None
        if states is not None and resume:
            # Copies, because the backward pass reads them after the cache has moved on.
            history, initial_state = states[0][..., 1:].to(x.dtype, copy=True), states[1].clone()
        widen: Callable[[Tensor], Tensor]
        if is_plain(self.dt_proj):
            # The scan adds the bias, in single precision and with no pass over memory.
            widen, delta_bias = functools.partial(linear, weight=self.dt_proj.weight), self.dt_proj.bias
        else:
            widen, delta_bias = self.dt_proj, None
        mixer = Mixer(
            self._convolution(history, seq_idx), self._select, widen, self.rates(), self.D, delta_bias
        )
        if states is None and seq_idx is None and is_plain(self.x_proj) and self.x_proj.bias is None:
            if self.d_inner == 1:
                return project(self.out_proj, mamba_shortcuts.mix_one_channel(mixer, x, z).mT)
            if mamba_shortcuts.folding_pays(x, self.d_state):
                mixer = mamba_shortcuts.fold(mixer, self.x_proj.weight)
        y = mix(
            mixer,
            x,
            z,
            self.checkpoint_lvl == 1 and all(map(is_plain, (self.conv1d, self.x_proj, self.dt_proj))),
            return_last_state=states is not None,
            initial_state=initial_state,
            seq_idx=seq_idx,
        )
        if states is not None:
            y, last_state = y
            remember_inputs(states[0], x.detach(), seq_idx, resume)
            states[1].copy_(last_state.detach())
        return project(self.out_proj, y.mT)

    def _project_in(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """x and z, (batch, d_inner, length) with channels last in memory."""
        check_dtype("hidden_states", hidden_states, self.in_proj)
        x, z = project_parts(self.in_proj, hidden_states, [self.d_inner, self.d_inner])
        return x.mT, z.mT

    def _convolution(self, history: Tensor | None, seq_idx: Tensor | None) -> Callable[[Tensor], Tensor]:
        conv = self.conv1d
        if is_plain(conv):
            # Read now: `functional_call` puts other weights back before the backward pass recomputes.
            weight, bias = conv.weight.squeeze(1), conv.bias
            return lambda x: causal_conv1d_fn(x, weight, bias, seq_idx, history, activation="silu")
        if seq_idx is not None:
            raise ValueError("seq_idx is given, but conv1d is wrapped or hooked and would mix the sequences")

        def call_module(x: Tensor) -> Tensor:
            inputs = x if history is None else torch.cat([history, x], 2)
            return F.silu(conv(inputs)[..., inputs.shape[2] - x.shape[2] : inputs.shape[2]])

        return call_module

    def _select(self, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        low_rank, B, C = project_parts(self.x_proj, u, [self.dt_rank, self.d_state, self.d_state])
        return low_rank, B.mT, C.mT


_USUAL_RATES = Mamba.rates


def _count(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} is {value!r}; expected a positive integer")
    return int(value)
