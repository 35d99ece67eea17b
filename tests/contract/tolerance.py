"""The accuracy that every op guarantees, as relative error ‖out − ref‖ / ‖ref‖ against the float64 reference.

- At most 2e-5 for float32 outputs and 1e-4 for their gradients.
- For half precision, at most twice what rounding the inputs and the result costs.
- A scan may add 1e-7 × min(length, 1/|Δ·A|), because its decay is rounded to float32.
- Where the reference run in float32 misses a bound, the bound is twice its error.
"""

import functools
import math

import torch

import ssmkernels
from tests.contract.running import differentiate, draw_gradient, is_differentiable, run

OUTPUT_BOUND = 2e-5
GRADIENT_BOUND = 1e-4
SCAN_ALLOWANCE = 1e-7


def widen(tensor):
    if not is_differentiable(tensor):
        return tensor
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def relative_error(actual, exact):
    """Infinite if `actual` is not finite, or is anything but zero where all of `exact` is."""
    assert actual.shape == exact.shape
    exact = widen(exact.detach().cpu())
    distance = float(torch.linalg.vector_norm(widen(actual.detach().cpu()) - exact))
    size = float(torch.linalg.vector_norm(exact))
    if distance == 0:
        return 0.0
    return distance / size if size > 0 and math.isfinite(distance) else math.inf


def float32_bound(name):
    return GRADIENT_BOUND if name.startswith("d_") else OUTPUT_BOUND


class Expectation:
    """What a case must give. `drawn`, `call` and `incoming` replace its arguments, call and gradients."""

    def __init__(self, case, drawn=None, call=None, incoming=draw_gradient):
        self._case, self._call, self._incoming = case, call or case.bind(), incoming
        self._drawn = drawn or case.draw()
        self._given = case.cast(self._drawn)
        self.exact = self._run_reference(self._drawn, widen, lambda _, gradient: widen(gradient))

    def check(self, results, names=None):
        """Assert that `results` has the right dtypes and values, for `names` or else for everything."""
        assert set(results) == set(names or self.exact)
        misses = []
        for name, actual in results.items():
            assert actual.dtype == self._dtype(name), name
            error, bound = relative_error(actual, self.exact[name]), self._bound(name)
            if error > bound and bound < self._reference_error(name) < math.inf:
                bound = 2 * self._reference_error(name)
            if error > bound:
                misses.append(f"{name} is off by {error:.2e}, over its bound of {bound:.2e}")
        assert not misses, "; ".join(misses)

    def _bound(self, name):
        bound = float32_bound(name)
        if self._case.precision != "float32":
            # A float32 result that no rounded input reaches keeps its float32 bound.
            rounded = self._from_rounded_inputs[name].to(self._dtype(name))
            cost = relative_error(rounded, self.exact[name])
            assert cost < math.inf, f"{name} overflows in this case"
            bound = max(bound, 2 * cost)
        if self._case.op.slowest_rate:
            rate = self._case.op.slowest_rate(self._drawn)
            bound += SCAN_ALLOWANCE * min(self._case.sizes["length"], 1 / rate if rate else math.inf)
        return bound

    def _dtype(self, name):
        if name == "last_state" and self._case.op.state_holds_inputs:
            return self._dtype("out")
        if name == "last_state" or (name == "out" and self._case.op.out_is_float32):
            return torch.complex64 if self.exact[name].is_complex() else torch.float32
        return self._given[self._case.main_input if name == "out" else name.removeprefix("d_")].dtype

    def _reference_error(self, name):
        return relative_error(self._in_float32[name], self.exact[name])

    def _round_gradient(self, name, gradient):
        return gradient.to(self._dtype(name))

    @functools.cached_property
    def _from_rounded_inputs(self):
        return self._run_reference(self._given, widen, lambda *item: widen(self._round_gradient(*item)))

    @functools.cached_property
    def _in_float32(self):
        return self._run_reference(self._given, lambda tensor: tensor, self._round_gradient)

    def _run_reference(self, tensors, convert, convert_gradient):
        with ssmkernels.backend("reference"):
            return differentiate(
                self._call,
                {name: convert(tensor) for name, tensor in tensors.items()},
                lambda name, output: convert_gradient(name, self._incoming(name, output)),
            )


# The back ends of one case run one after another, or nearly so.
expect = functools.lru_cache(maxsize=64)(Expectation)


def assert_meets_contract(case, backend):
    results = run(case, backend)
    expect(case).check(results)


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert torch.equal(actual[name], expected[name]), name
