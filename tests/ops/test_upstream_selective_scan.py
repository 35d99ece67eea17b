"""`selective_scan_fn` against mamba-ssm, in every form that mamba-ssm takes."""

import pytest
import torch

import ssmkernels
from tests.contract.running import differentiate
from tests.ops.upstream_helpers import HALVES, assert_agree, skip_unless_served

# Upstream's varying C must have as many groups as its B, and a constant B has one.
LAYOUTS = [
    ("shared", "shared"),
    ("shared", "constant"),
    ("constant", "shared"),
    ("constant", "constant"),
    ("grouped", "grouped"),
    ("grouped", "constant"),
]


def draw(device, layouts=LAYOUTS[0], numbers=torch.float32, dtype=torch.float32, length=None):
    # On a GPU, the length passes upstream's chunk of 2,048 steps.
    batch, channels, state, usual_length = (2, 40, 16, 2100) if device.type == "cuda" else (2, 6, 3, 19)
    length = length or usual_length
    columns = 2 * length if numbers.is_complex else length

    def coefficients(layout):
        if layout == "constant":
            return torch.randn(channels, state, dtype=numbers)
        return torch.randn(batch, *[2] * (layout == "grouped"), state, columns).to(dtype)

    A = -0.5 - torch.rand(channels, state)
    tensors = {
        "u": torch.randn(batch, channels, length).to(dtype),
        "delta": torch.rand(batch, channels, length).to(dtype),
        "A": torch.complex(A, torch.randn_like(A)) if numbers.is_complex else A,
        "B": coefficients(layouts[0]),
        "C": coefficients(layouts[1]),
        "D": torch.randn(channels),
        "z": torch.randn(batch, channels, length).to(dtype),
        "delta_bias": torch.rand(channels),
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()}


@pytest.fixture
def compare(backend, upstream):
    skip_unless_served("selective_scan_fn", backend)
    functions = (ssmkernels.selective_scan_fn, upstream(backend.device).selective_scan_fn)

    def results(function, tensors, softplus, return_last_state):
        last_state = {}

        def call(**leaves):
            out = function(**leaves, delta_softplus=softplus, return_last_state=return_last_state)
            if return_last_state:
                # Upstream's kernel discards a gradient that arrives here, so none is sent.
                out, last_state["last_state"] = out
            return {"out": out}

        return differentiate(call, tensors) | last_state

    def check(tensors, softplus=True, return_last_state=True):
        ours, theirs = (results(function, tensors, softplus, return_last_state) for function in functions)
        assert_agree(ours, theirs, tensors["u"].dtype)

    return check


@pytest.mark.parametrize("numbers", [torch.float32, torch.complex64], ids=["real", "complex"])
@pytest.mark.parametrize("layouts", LAYOUTS, ids="-".join)
def test_layouts_of_B_and_C(layouts, numbers, backend, compare):
    compare(draw(backend.device, layouts, numbers))


@pytest.mark.parametrize("absent", [("D",), ("z",), ("delta_bias",), ("D", "z", "delta_bias")], ids="-".join)
def test_optional_tensors(absent, backend, compare):
    tensors = {name: tensor for name, tensor in draw(backend.device).items() if name not in absent}
    compare(tensors, softplus="z" not in absent, return_last_state=False)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision(dtype, backend, compare):
    compare(draw(backend.device, dtype=dtype))


def test_one_token(backend, compare):
    compare(draw(backend.device, length=1), return_last_state=False)


def test_channel_last_sequences(backend, compare):
    tensors = draw(backend.device)
    compare(tensors | {name: tensors[name].mT.contiguous().mT for name in ("u", "z", "B", "C")})


def test_both_sides_of_softplus_threshold(backend, compare):
    tensors = draw(backend.device)
    compare(tensors | {"delta": 40 * tensors["delta"] - 10, "A": tensors["A"] / 20})
