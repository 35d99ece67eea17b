"""The S5 layer under autocast, and cast to other dtypes."""

import copy

import pytest
import torch

from ssmkernels.nn import S5
from tests.nn.s5_helpers import assert_agree, make_inputs, make_layer, run_exactly, run_layer

HALVES = [torch.bfloat16, torch.float16]
CASTS = {
    "double": (lambda layer: layer.double(), torch.float64),
    "half": (lambda layer: layer.half(), torch.float16),
    "bfloat16": (lambda layer: layer.bfloat16(), torch.bfloat16),
    "to_float64": (lambda layer: layer.to(torch.float64), torch.float64),
    "to_float32": (lambda layer: layer.to(torch.float32), torch.float32),
    "to_device_and_bfloat16": (lambda layer: layer.to("cpu", torch.bfloat16), torch.bfloat16),
    "type": (lambda layer: layer.type(torch.float16), torch.float16),
    "through_a_parent": (lambda layer: torch.nn.Sequential(layer).to(torch.float64), torch.float64),
    "there_and_back": (lambda layer: layer.double().to(torch.float32), torch.float32),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CASTS)
def test_a_cast_loses_nothing_of_the_modes_and_steps(name):
    cast, dtype = CASTS[name]
    layer = make_layer()
    layer(**make_inputs()).sum().backward()
    before = {
        key: (each, each.detach().clone(), each.grad.clone()) for key, each in layer.seq.named_parameters()
    }
    cast(layer)
    precise = torch.promote_types(dtype, torch.float32)
    dtypes = {
        "Lambda": precise.to_complex(),
        "C": precise.to_complex(),
        "log_step": precise,
        "B": dtype,
        "D": dtype,
    }
    for key, (parameter, value, gradient) in before.items():
        assert getattr(layer.seq, key) is parameter, "an optimiser would lose it"
        torch.testing.assert_close(parameter.detach(), value.to(dtypes[key]), rtol=0, atol=0)
        torch.testing.assert_close(parameter.grad, gradient.to(dtypes[key]), rtol=0, atol=0)


def test_sharing_memory_reaches_the_complex_parameters():
    assert all(parameter.is_shared() for parameter in make_layer().share_memory().parameters())


def test_a_float64_layer_is_float64_throughout():
    layer = make_layer().double()
    inputs = make_inputs(length=4, state=True)
    arguments = inputs["signal"].double(), inputs["step_scale"].double(), inputs["state"].cdouble()

    def call(signal, step_scale, state, *parameters):
        weights = dict(zip(dict(layer.named_parameters()), parameters, strict=True))
        return torch.func.functional_call(layer, weights, (signal, step_scale, state, True))

    assert torch.autograd.gradcheck(
        call, (*(each.requires_grad_() for each in arguments), *layer.parameters())
    )


def in_half(layer, inputs, mode, dtype):
    """Results of a float32 layer under autocast, or of a copy cast to `dtype`."""
    if mode == "autocast":
        return run_layer(layer, inputs, torch.autocast(layer.seq.D.device.type, dtype)(layer))
    return run_layer(copy.deepcopy(layer).to(dtype), inputs | {"signal": inputs["signal"].to(dtype)})


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("mode", ["autocast", "cast"])
def test_half_precision(mode, dtype, backend):
    layer, inputs = make_layer(bidir=True).to(backend.device), make_inputs()
    results = in_half(layer, inputs, mode, dtype)
    assert results["out"].dtype == dtype
    # Eight roundings lie on a result's path, and each costs at most half of eps.
    assert_agree(results, run_exactly(layer, inputs), bound=4 * torch.finfo(dtype).eps)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_autocast_compiles_whole(dtype, cpu_backend):
    layer, inputs = make_layer(), make_inputs()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", dtype):
        torch.testing.assert_close(compiled(**inputs), layer(**inputs))


@pytest.mark.parametrize("mode", ["autocast", "cast"])
def test_states_beyond_the_range_of_float16(mode, backend):
    """An integrator of 1,024 inputs of 100, read out through 2^-10."""
    layer = S5(1, 1).to(backend.device)
    weights = {"Lambda": [0j], "B": [[[1.0, 0.0]]], "C": [[2**-10 + 0j]], "D": [0.0], "log_step": [0.0]}
    layer.seq.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    signal = torch.full((1, 1024, 1), 100.0, device=backend.device)
    if mode == "cast":
        layer, signal = layer.half(), signal.half()
    with torch.autocast(backend.device.type, torch.float16, enabled=mode == "autocast"):
        out, state = layer(signal, return_state=True)
    assert out.isfinite().all()
    assert (out.dtype, out[0, -1].item()) == (torch.float16, 100)
    assert (state.dtype, state.item()) == (torch.complex64, 102400)
