"""Calls of the two in-place decoding ops, and what they must give."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import pytest
import torch

import ssmkernels
from tests.contract.tolerance import OUTPUT_BOUND, relative_error, widen


@dataclass(frozen=True, eq=False)
class Step:
    op: str
    state: str  # the names of two arguments
    indices: str
    axes: Mapping[str, str]  # the axes of each tensor argument
    sizes: Mapping[str, int]
    options: Mapping[str, object] = field(default_factory=dict)

    def resized(self, **sizes):
        return replace(self, sizes={**self.sizes, **sizes})

    def taking(self, **axes):
        return replace(self, axes={**self.axes, **axes})

    def without(self, *names):
        axes, options = [
            {k: v for k, v in each.items() if k not in names} for each in (self.axes, self.options)
        ]
        return replace(self, axes=axes, options=options)

    def pooled(self):
        state_axes = self.axes[self.state].replace("batch", "slots")
        return self.taking(**{self.state: state_axes, self.indices: "batch"}).resized(slots=5)

    def draw(self, dtype=torch.float32):
        return {name: self._draw(name, dtype) for name in self.axes}

    def _draw(self, name, dtype):
        shape = [self.sizes[axis] for axis in self.axes[name].split()]
        if name == self.indices:  # The second row, and any beyond the pool, is padding.
            slots = torch.cat([torch.randperm(self.sizes["slots"]), torch.full(shape, -7)])[: shape[0]]
            return slots.where(torch.arange(shape[0]) != 1, -1).int()
        if name == "cache_seqlens":
            return torch.randint(-20, 100, shape, dtype=torch.int32)
        return (-torch.rand(shape) if name == "A" else torch.randn(shape)).to(dtype)

    def __call__(self, **tensors):
        return getattr(ssmkernels, self.op)(**tensors, **self.options)

    def exact(self, tensors):
        """The output and the new state, by the reference in float64."""
        wide = {name: widen(tensor.detach().cpu()).clone() for name, tensor in tensors.items()}
        with ssmkernels.backend("reference"):
            return self(**wide), wide[self.state]

    def check(self, tensors, call=None):
        """Call on `tensors`, and assert the values, the dtypes and that only the state has changed."""
        before = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        out = (call or self)(**tensors)
        assert (out.dtype, out.device) == (tensors["x"].dtype, tensors["x"].device)
        for actual, exact in zip((out, tensors[self.state]), self.exact(before), strict=True):
            assert_accurate(actual, exact)
        for name in tensors.keys() - {self.state}:
            assert torch.equal(tensors[name], before[name]), name
        return out


def assert_accurate(actual, exact):
    """`exact` comes from the same rounded inputs, so half precision may only cost the result's rounding."""
    assert relative_error(actual, exact) <= max(
        OUTPUT_BOUND, 2 * relative_error(exact.to(actual.dtype), exact)
    )


def on(backend, tensors):
    return {name: tensor.to(backend.device) for name, tensor in tensors.items()}


def laid_out(step, tensors, layout):
    return {name: layout(tensor, tuple(step.axes[name].split())) for name, tensor in tensors.items()}


def over(steps):
    return pytest.mark.parametrize("step", steps.values(), ids=steps)


def _scan_axes(channels, groups):
    sequence, vector = f"batch {channels}", f"batch {groups} size"
    return {
        **{"state": f"{sequence} size", "x": sequence, "dt": sequence, "A": f"{channels} size"},
        **{"B": vector, "C": vector, "D": channels, "z": sequence, "dt_bias": channels},
    }


SCAN = Step(
    "selective_state_update",
    "state",
    "state_batch_indices",
    _scan_axes("channels", ""),
    {"batch": 3, "channels": 38, "size": 16, "heads": 4, "groups": 2},
    {"dt_softplus": True},
)
HEADS = SCAN.taking(**_scan_axes("heads channels", "groups")).resized(channels=17, size=5)
CONV = Step(
    "causal_conv1d_update",
    "conv_state",
    "conv_state_indices",
    {
        "conv_state": "batch channels kept",
        "x": "batch channels",
        "weight": "channels width",
        "bias": "channels",
    },
    {"batch": 3, "channels": 38, "kept": 4, "width": 4, "length": 3},
    {"activation": "silu"},
)
TOKENS = CONV.taking(x="batch channels length")
RING = TOKENS.taking(cache_seqlens="batch").resized(kept=7)

POOLED = {"heads_in_pool": HEADS.pooled(), "ring_in_pool": RING.pooled()}
PLAIN = {"scan": SCAN, "conv": CONV}
MAIN = PLAIN | POOLED
