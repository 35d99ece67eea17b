"""`causal_conv1d_fn` against causal-conv1d, in every form that causal-conv1d takes."""

import pytest
import torch

import ssmkernels
from tests.contract.running import differentiate
from tests.ops.upstream_helpers import HALVES, assert_agree, skip_unless_served

BATCH, CHANNELS = 2, 16  # Upstream's channel-last kernel needs a multiple of 8 channels.


def draw(device, width=4, length=21, channel_last=True, dtype=torch.float32, weight_dtype=torch.float32):
    def sequence(length):
        tensor = torch.randn(BATCH, length, CHANNELS, device=device).to(dtype).mT
        return tensor if channel_last else tensor.contiguous()

    tensors = {
        "x": sequence(length),
        "weight": torch.randn(CHANNELS, width, device=device).to(weight_dtype),
        "bias": torch.randn(CHANNELS, device=device).to(weight_dtype),
    }
    return tensors, {"initial_states": sequence(width - 1)}


@pytest.fixture
def functions(backend, upstream):
    skip_unless_served("causal_conv1d_fn", backend)
    return ssmkernels.causal_conv1d_fn, upstream(backend.device).causal_conv1d_fn


def compare(functions, tensors, activation="silu", **options):
    def results(function):
        def call(**leaves):
            out = function(**leaves, activation=activation, **options)
            return {"out": out[0], "final": out[1]} if options.get("return_final_states") else {"out": out}

        return differentiate(call, tensors)

    assert_agree(*map(results, functions), tensors["x"].dtype)


@pytest.mark.parametrize("channel_last", [False, True], ids=["time_last", "channel_last"])
@pytest.mark.parametrize(("width", "activation"), [(2, "swish"), (3, None), (4, "silu")])
def test_widths_and_layouts(width, activation, channel_last, backend, functions):
    compare(functions, draw(backend.device, width, channel_last=channel_last)[0], activation)


def test_without_a_bias(backend, functions):
    tensors, _ = draw(backend.device)
    del tensors["bias"]
    compare(functions, tensors)


@pytest.mark.parametrize("weights", ["half", "single"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision(dtype, weights, backend, functions):
    weight_dtype = dtype if weights == "half" else torch.float32
    compare(functions, draw(backend.device, dtype=dtype, weight_dtype=weight_dtype)[0])


@pytest.mark.parametrize("length", [2, 21])
@pytest.mark.parametrize(("initial", "final"), [(True, False), (False, True), (True, True)])
def test_states(initial, final, length, backend, functions):
    tensors, states = draw(backend.device, length=length)
    compare(functions, tensors | states if initial else tensors, return_final_states=final)


def test_a_buffer_for_the_final_states(backend, functions):
    tensors, states = draw(backend.device)

    def results(function):
        buffer = states["initial_states"].clone()
        out, final = function(**tensors, return_final_states=True, final_states_out=buffer)
        assert final.data_ptr() == buffer.data_ptr()
        return {"out": out, "final": buffer}

    assert_agree(*map(results, functions))


@pytest.mark.parametrize("initial", [False, True], ids=["from_zero", "from_states"])
def test_packed_sequences_with_padding(initial, backend, functions):
    tensors, states = draw(backend.device)
    rows = [[0] * 2 + [1] + [2] * 9 + [3] * 6 + [-1] * 3, [-1] * 2 + [5] * 8 + [-1] + [6] * 10]
    seq_idx = torch.tensor(rows, dtype=torch.int32, device=backend.device)
    compare(functions, tensors | states if initial else tensors, seq_idx=seq_idx)
