"""The S5 layer: streaming, packing, errors, tracing and memory."""

import pytest
import torch

from ssmkernels.nn import S5
from tests.contract.observers import peak_bytes
from tests.nn.s5_helpers import (
    BATCH,
    STATE,
    WIDTH,
    assert_agree,
    make_inputs,
    make_layer,
    run_exactly,
    run_layer,
)


@pytest.mark.parametrize("bidir", [False, True])
def test_matches_itself_in_float64(bidir, backend):
    layer, inputs = make_layer(bidir=bidir).to(backend.device), make_inputs()
    assert_agree(run_layer(layer, inputs), run_exactly(layer, inputs))


def test_stepping_after_a_prefill_equals_the_parallel_pass(backend):
    layer, inputs = make_layer().to(backend.device), make_inputs(8 if backend.emulated else 64)

    def streamed(signal, step_scale):
        out, state = layer(signal[:, :2], step_scale[:, :2], layer.initial_state(BATCH), return_state=True)
        outs = list(out.unbind(1))
        for time in range(2, signal.shape[1]):
            out, state = layer.step(signal[:, time], state, step_scale[:, time])
            outs.append(out)
        return torch.stack(outs, dim=1), state

    assert_agree(run_layer(layer, inputs, streamed), run_exactly(layer, inputs, return_state=True))


def test_no_state_is_the_zero_state():
    layer, token = make_layer(), torch.randn(BATCH, WIDTH)
    assert layer.initial_state().shape == (STATE,)
    torch.testing.assert_close(layer.step(token, None), layer.step(token, layer.initial_state(BATCH)))


@pytest.mark.parametrize("bidir", [False, True])
def test_packed_sequences_equal_separate_calls(bidir, backend):
    layer, inputs, lengths = make_layer(bidir=bidir).to(backend.device), make_inputs(), [13, 20]
    seq_idx = torch.arange(2).repeat_interleave(torch.tensor(lengths)).expand(BATCH, -1)

    def separately(signal, step_scale):
        return torch.cat(list(map(layer, signal.split(lengths, 1), step_scale.split(lengths, 1))), dim=1)

    assert_agree(run_layer(layer, inputs | {"seq_idx": seq_idx}), run_layer(layer, inputs, separately))


@pytest.mark.parametrize("shape", [(0, 5, WIDTH), (BATCH, 0, WIDTH)], ids=["no_rows", "no_tokens"])
def test_empty_input(shape, backend):
    results = run_layer(make_layer().to(backend.device), {"signal": torch.zeros(shape)})
    assert results["out"].shape == shape
    assert not any(result.any() for result in results.values())


def test_state_width_defaults_to_width():
    assert S5(10).seq.Lambda.shape == (10,)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("liquid", True, NotImplementedError),
        ("degree", 2, NotImplementedError),
        ("factor_rank", 4, NotImplementedError),
        ("bcInit", "factorized", ValueError),
        ("block_count", 3, ValueError),
        ("block_count", 0, ValueError),
        ("width", -1, ValueError),
        ("state_width", -4, ValueError),
        ("dt_min", 0.0, ValueError),
        ("dt_max", 1e-05, ValueError),
    ],
)
def test_constructor_errors_name_the_argument_and_its_value(name, value, error):
    with pytest.raises(error, match=f"{name} .*{value}"):
        S5(**{"width": 8, name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("signal", [[1.0]]),
        ("signal", torch.zeros(5, WIDTH)),
        ("signal", torch.zeros(BATCH, 5, WIDTH + 1)),
        ("signal", torch.zeros(BATCH, 5, WIDTH, dtype=torch.int64)),
        ("step_scale", torch.ones(5)),
        ("step_scale", "fast"),
        ("state", torch.zeros(STATE, dtype=torch.complex64)),
        ("state", (torch.zeros(BATCH, STATE),)),
        ("seq_idx", torch.zeros(BATCH, 4, dtype=torch.int64)),
    ],
)
def test_call_errors_name_the_argument(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} .*expected"):
        make_layer()(**{"signal": torch.zeros(BATCH, 5, WIDTH), name: value})


def test_step_refuses_a_sequence():
    with pytest.raises(ValueError, match=rf"^signal .*expected \(batch, {WIDTH}\)"):
        make_layer().step(torch.zeros(BATCH, 1, WIDTH), None)


def test_a_bidirectional_layer_refuses_states():
    layer, signal = make_layer(bidir=True), torch.zeros(BATCH, 5, WIDTH)
    with pytest.raises(ValueError, match="bidir"):
        layer(signal, return_state=True)
    with pytest.raises(ValueError, match="bidir"):
        layer(signal, state=layer.initial_state(BATCH))
    with pytest.raises(ValueError, match="bidir"):
        layer.step(signal[:, 0], None)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("bidir", [False, True])
def test_one_compilation_serves_every_length(bidir, fused_backend):
    layer = make_layer(bidir=bidir).to(fused_backend.device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, length in enumerate((33, 64, 129)):
        inputs = make_inputs(length, state=not bidir)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = run_layer(layer, inputs, compiled, return_state=not bidir)
        assert_agree(results, run_exactly(layer, inputs, return_state=not bidir))


@pytest.mark.usefixtures("fresh_compiler")
def test_inductor(cpu_backend):
    layer, inputs = make_layer(bidir=True), make_inputs()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    assert_agree(run_layer(layer, inputs, compiled), run_exactly(layer, inputs))


def test_export_survives_saving_and_takes_any_length(fused_backend, tmp_path):
    layer, length = make_layer(bidir=True).to(fused_backend.device), torch.export.Dim("length")
    example, longer = (
        tuple(tensor.to(fused_backend.device) for tensor in make_inputs(size).values()) for size in (33, 70)
    )
    program = torch.export.export(layer, example, dynamic_shapes=({1: length}, {1: length}))
    torch.export.save(program, tmp_path / "layer.pt2")
    assert_agree(
        {"out": torch.export.load(tmp_path / "layer.pt2").module()(*longer)}, {"out": layer(*longer)}
    )


def test_built_on_the_meta_device_and_filled_later():
    source, inputs = make_layer(), make_inputs()
    with torch.device("meta"):
        layer = make_layer()
        assert layer(torch.empty(BATCH, 3, WIDTH)).shape == (BATCH, 3, WIDTH)
    layer.to_empty(device="cpu").load_state_dict(source.state_dict())
    assert torch.equal(layer(**inputs), source(**inputs))


@pytest.mark.parametrize(("length", "width", "state"), [(2048, 64, 64), (8192, 576, 512)])
def test_a_step_for_each_token_takes_memory_in_width_plus_state(length, width, state, fused_backend):
    """s5-pytorch makes a (batch, length, width, state) tensor here, and needs 60 GB for the larger size."""
    fused_backend.skip_unless_affordable(2 * length, 2 * length * state)
    device = fused_backend.device
    layer = S5(width, state).to(device)
    signal = torch.randn(2, length, width, device=device, requires_grad=True)
    step_scale = torch.rand(2, length, device=device, requires_grad=True)

    def train():
        layer(signal, step_scale).sum().backward()

    train()  # cuBLAS takes its workspace on first use.
    # Input, states and the gradients of both are 8 floats for each mode; the rest is fewer for each feature.
    assert peak_bytes(train, device) < min(10 * 4 * 2 * length * (width + state), 1e9)
