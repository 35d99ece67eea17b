"""The S5 reference, which every kernel is judged by, against things that share no code with it."""

import itertools
from dataclasses import replace

import mpmath
import pytest
import torch

from tests.contract.cases import Case, over
from tests.contract.descriptions.s5_scan import OP
from tests.contract.running import as_leaves, differentiate
from tests.contract.tolerance import relative_error, widen

# Rounding Δ·Λ to float64 costs 1e-16 of it, and the fastest mode that does not die at once has |Δ·Λ| of 200.
FLOAT64_BOUND = 1e-12


def in_float64(case):
    return {name: widen(tensor) for name, tensor in case.draw().items()}


def as_complex(tensor):
    return tensor if tensor.is_complex() else torch.view_as_complex(tensor)


def discretize(Lambda, delta, discretization):
    z = delta * Lambda
    if discretization == "bilinear":
        return (1 + z / 2) / (1 - z / 2), delta / (1 - z / 2)
    return mpmath.exp(z), mpmath.expm1(z) / Lambda if Lambda else delta


def scan_one_mode(xs, Lambda, deltas, ids, state, discretization):
    """The docstring's recurrence on Python numbers. Returns every state."""
    states = []
    for time, (x, delta) in enumerate(zip(xs, deltas, strict=True)):
        if time and ids[time] != ids[time - 1]:
            state = 0
        decay, gain = discretize(mpmath.mpc(Lambda), delta, discretization)
        state = decay * state + gain * x
        states.append(state)
    return states


def scan_by_loops(x, Lambda, step, initial_state, seq_idx, direction, step_scale=None, discretization="zoh"):
    """Every state (batch, length, scans, modes) and the last (batch, scans, modes)."""
    batch, length, modes = x.shape[0], x.shape[1], x.shape[-2]
    x = as_complex(x).reshape(batch, length, -1, modes)
    groups = x.shape[2]
    Lambda, step = as_complex(Lambda).reshape(groups, modes), step.reshape(groups, modes)
    initial = as_complex(initial_state).reshape(batch, -1, modes)
    scale = torch.as_tensor(1 if step_scale is None else step_scale, dtype=torch.float64)
    scale = scale[(..., *[None] * (3 - scale.ndim))].expand(batch, length, groups)
    ways = {"forward": [1], "backward": [-1], "both": [1, -1]}
    directions = [direction] * groups if isinstance(direction, str) else direction
    scans = [(group, way) for group in range(groups) for way in ways[directions[group]]]

    out, last = x.new_empty(batch, length, len(scans), modes), torch.empty_like(initial)
    for row, (scan, (group, way)), mode in itertools.product(range(batch), enumerate(scans), range(modes)):
        states = scan_one_mode(
            x[row, :, group, mode].tolist()[::way],
            Lambda[group, mode].item(),
            (scale[row, :, group] * step[group, mode]).tolist()[::way],
            seq_idx[row].tolist()[::way],
            initial[row, scan, mode].item(),
            discretization,
        )
        out[row, :, scan, mode] = x.new_tensor([complex(state) for state in states[::way]])
        last[row, scan, mode] = complex(states[-1])
    return out, last


FULL = [Case(OP, name, states=True, packed=True) for name in OP.variants]
IN_EACH_REGIME = [
    replace(case, regime=regime)
    for case in FULL
    if case.variant_name in OP.core_variants
    for regime in OP.regimes
]


@over(case.resized(length=9, state=3) for case in FULL + IN_EACH_REGIME)
def test_values_against_mpmath(case):
    inputs = in_float64(case)
    with mpmath.workdps(40):
        out, last_state = scan_by_loops(**inputs, **case.variant.options)
    results = case.bind()(**inputs)
    assert results["out"].shape == case.shape("out")
    assert results["last_state"].shape == case.shape("last_state")
    assert relative_error(as_complex(results["out"]).reshape(out.shape), out) <= FLOAT64_BOUND
    assert (
        relative_error(as_complex(results["last_state"]).reshape(last_state.shape), last_state)
        <= FLOAT64_BOUND
    )


def positional_call(case):
    leaves = as_leaves(in_float64(case))

    def call(*tensors):
        return tuple(case.bind()(**dict(zip(leaves, tensors, strict=True))).values())

    return call, tuple(leaves.values())


@over(case.resized(length=5, state=2) for case in FULL)
def test_gradients_against_finite_differences(case):
    assert torch.autograd.gradcheck(*positional_call(case), fast_mode=True)


@over(Case(OP, name, states=True).resized(length=3, state=2) for name in OP.core_variants)
def test_second_derivatives_against_finite_differences(case):
    assert torch.autograd.gradgradcheck(*positional_call(case), fast_mode=True)


@pytest.mark.parametrize("size", [0, 1e-200, 1e-12, 1e-4, 0.2499, 0.2501, 3, 1e3])
def test_derivative_of_the_gain_on_both_sides_of_the_series(size):
    """Finite differences cannot see the digits that the plain formula loses near Λ = 0."""
    Lambda = size * (-0.6 + 0.8j)
    inputs = {"x": torch.tensor([[[[1.0, 0.0]]]]).double(), "step": torch.ones(1).double()}
    inputs["Lambda"] = torch.tensor([Lambda], dtype=torch.complex128)
    results = differentiate(lambda **tensors: {"out": OP.function(**tensors)}, inputs, lambda *_: inputs["x"])
    # d/dΛ of (exp(Λ) - 1) / Λ is 1F1(2; 3; Λ) / 2. torch gives the conjugate.
    exact = complex(mpmath.hyp1f1(2, 3, Lambda) / 2).conjugate()
    assert results["d_Lambda"].item() == pytest.approx(exact, rel=FLOAT64_BOUND, abs=0)
