"""nn.S5 against the real s5-pytorch package."""

import functools
import inspect

import pytest
import torch

import ssmkernels
from tests.contract.tolerance import OUTPUT_BOUND, relative_error, widen
from tests.nn.s5_helpers import (
    BATCH,
    LENGTH,
    STATE,
    WIDTH,
    assert_agree,
    make_inputs,
    make_layer,
    run_layer,
    widened,
)

s5_model = pytest.importorskip("s5.s5_model", reason="needs s5-pytorch")

CONSTRUCTIONS = [{}, {"bidir": True}, {"block_count": 2}, {"bcInit": "complex_normal", "bidir": True}]


@pytest.fixture
def make_pair(monkeypatch):
    """Our layer with s5-pytorch's weights, and s5-pytorch's in float64, where its exp(z) - 1 is accurate."""

    def make(device, **options):
        theirs, ours = s5_model.S5(WIDTH, STATE, **options), make_layer(**options)
        ours.load_state_dict(theirs.state_dict())
        for parameter in theirs.parameters():
            parameter.data = widen(parameter.data)
        monkeypatch.setattr(
            s5_model, "as_complex", functools.partial(s5_model.as_complex, dtype=torch.complex128)
        )
        return ours.to(device), theirs

    return make


@pytest.mark.parametrize("method", ["__init__", "forward", "initial_state"])
def test_signatures(method):
    def positional(layer):
        parameters = inspect.signature(getattr(layer, method)).parameters.values()
        return [(each.name, each.default) for each in parameters if each.kind != each.KEYWORD_ONLY]

    assert positional(ssmkernels.nn.S5) == positional(s5_model.S5)


@pytest.mark.parametrize("options", CONSTRUCTIONS, ids=str)
def test_state_dicts_have_the_same_keys_shapes_and_dtypes(options):
    def describe(layer):
        return {name: (tensor.shape, tensor.dtype) for name, tensor in layer.state_dict().items()}

    assert describe(make_layer(**options)) == describe(s5_model.S5(WIDTH, STATE, **options))


def test_parameters_come_in_the_same_order():
    """An optimiser's saved state refers to them by position."""
    ours, theirs = make_layer(), s5_model.S5(WIDTH, STATE)
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]


@pytest.mark.parametrize("bidir", [False, True])
def test_our_weights_in_the_unaltered_package(bidir):
    ours, theirs = ssmkernels.nn.S5(32, 64, bidir=bidir), s5_model.S5(32, 64, bidir=bidir)
    theirs.load_state_dict(ours.state_dict())
    inputs = {"signal": torch.randn(2, 96, 32), "step_scale": torch.rand(2, 96) + 0.5}
    # In float32 its exp(z) - 1 keeps about four digits at the smallest initial |z|, 5e-4.
    assert_agree(run_layer(ours, inputs), run_layer(theirs, inputs), bound=1e-4)


@pytest.mark.parametrize("options", CONSTRUCTIONS, ids=str)
def test_outputs_and_gradients(options, make_pair, backend):
    ours, theirs = make_pair(backend.device, **options)
    inputs = make_inputs()
    assert_agree(run_layer(ours, inputs), run_layer(theirs, widened(inputs)))


@pytest.mark.parametrize("with_state", [False, True], ids=["from_rest", "with_state"])
@pytest.mark.parametrize("scale", [None, 0.25, 2, (BATCH,), (BATCH, LENGTH)], ids=str)
def test_every_form_of_step_scale(scale, with_state, make_pair, backend):
    ours, theirs = make_pair(backend.device)
    inputs, options = make_inputs(state=with_state), {"return_state": with_state}
    del inputs["step_scale"]
    if isinstance(scale, tuple):
        inputs["step_scale"] = torch.rand(scale) + 0.5
    elif scale is not None:
        options["step_scale"] = scale
    assert_agree(run_layer(ours, inputs, **options), run_layer(theirs, widened(inputs), **options))


@pytest.mark.parametrize("step_scale", [0.5, torch.tensor(0.5)], ids=["number", "tensor"])
def test_forward_rnn(step_scale, make_pair, cpu_backend):
    ours, theirs = make_pair(cpu_backend.device)
    # s5-pytorch's users start from real zeros, since its initial_state() is broken.
    our_state, their_state = torch.zeros(STATE), torch.zeros(STATE)
    for token in torch.randn(5, WIDTH):
        our_out, our_state = ours.seq.forward_rnn(token, our_state, step_scale)
        their_out, their_state = theirs.seq.forward_rnn(token.double(), their_state, step_scale)
        assert relative_error(our_out, their_out) <= OUTPUT_BOUND
        assert relative_error(our_state, their_state) <= OUTPUT_BOUND
