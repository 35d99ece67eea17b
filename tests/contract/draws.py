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
