"""Ways to draw an argument's values, for the descriptions. Each returns a function of the shape."""

import math

import torch


def between(low, high):
    """Positive values, evenly spread in their logarithm."""
    return lambda shape: torch.empty(shape).uniform_(math.log(low), math.log(high)).exp()


def constant(value):
    return lambda shape: torch.full(shape, value)


def with_zeros(draw):
    return lambda shape: draw(shape) * (torch.arange(math.prod(shape)).reshape(shape) % 3 > 0)


def complex_normal(shape):
    return torch.randn(shape, dtype=torch.complex64)


def modes(low, high, angles=(0.55 * math.pi, 1.45 * math.pi)):
    """Complex modes with magnitudes from `low` to `high`. The default angles all decay."""
    return lambda shape: torch.polar(between(low, high)(shape), torch.empty(shape).uniform_(*angles))


usual_modes = modes(0.3, 3)
unit_step = between(0.9, 1.1)


def hard_modes(name):
    """Hard values of Δ·A, for an op whose complex modes are the argument `name`."""
    return {
        "zero_modes": {name: constant(0j)},
        "some_zero_modes": {name: with_zeros(usual_modes)},
        "zero_steps": {"step": with_zeros(unit_step), "step_scale": with_zeros(unit_step)},
        # The square of their size underflows float32.
        "vanishing_modes": {name: modes(1e-26, 1e-24)},
        "tiny_steps": {"step": between(1e-8, 1e-7)},
        "slow": {name: modes(1e-4, 1e-3), "step": unit_step},
        # Kernels change from a series to exp(z) - 1 somewhere in these two.
        "near_0.05": {name: modes(0.03, 0.12), "step": unit_step},
        "near_0.5": {name: modes(0.2, 0.7), "step": unit_step},
        "fast": {name: modes(10, 100), "step": unit_step},
        "huge": {name: modes(1e3, 1e4), "step": between(1e2, 1e4)},
        "undamped": {name: lambda shape: 1j * torch.randn(shape)},
        "growing": {name: modes(0.1, 0.5, angles=(-1, 1))},
    }
