"""`nn.S4D`, against its equations in float64 and the interface of the s4 repository's layer."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

from ssmkernels.nn import S4D
from tests.contract.tolerance import GRADIENT_BOUND, OUTPUT_BOUND, relative_error


def filter_by_the_equation(weights, length):
    step = weights["kernel.log_dt"].exp()[:, None]
    A = torch.complex(-weights["kernel.log_A_real"].exp(), weights["kernel.A_imag"])
    gains = torch.view_as_complex(weights["kernel.C"]) * torch.expm1(step * A) / A
    return 2 * (gains[..., None] * torch.exp((step * A)[..., None] * torch.arange(length))).sum(1).real


def by_the_equations(layer, u):
    """For a float64 layer and a time-last input."""
    weights, length = layer.state_dict(keep_vars=True), u.shape[2]
    spectrum = torch.fft.rfft(u, 2 * length) * torch.fft.rfft(
        filter_by_the_equation(weights, length), 2 * length
    )
    y = torch.fft.irfft(spectrum)[..., :length] + weights["D"][:, None] * u
    return F.glu(F.conv1d(F.gelu(y), weights["output_linear.0.weight"], weights["output_linear.0.bias"]), 1)


@pytest.mark.parametrize("transposed", [True, False])
def test_outputs_and_gradients(transposed, backend):
    layer, u, d_out = S4D(3, 10, transposed=transposed), torch.randn(4, 3, 70), torch.randn(4, 3, 70)
    exact_layer = copy.deepcopy(layer).double()
    exact = by_the_equations(exact_layer, u.double())
    exact.backward(d_out.double())

    u = u.to(backend.device)
    out, state = layer.to(backend.device)(u if transposed else u.mT.contiguous(), lengths="ignored")
    out = out if transposed else out.mT
    out.backward(d_out.to(backend.device))
    assert state is None
    assert relative_error(out, exact) <= OUTPUT_BOUND
    for (name, ours), theirs in zip(layer.named_parameters(), exact_layer.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) <= GRADIENT_BOUND, name


def test_the_filter(backend):
    layer = S4D(3)
    exact = filter_by_the_equation(copy.deepcopy(layer).double().state_dict(), 300)
    assert relative_error(layer.to(backend.device).kernel(300), exact) <= OUTPUT_BOUND


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [1, 784, 1001, 16384])
def test_half_precision_at_any_length(length, dtype, fused_backend):
    fused_backend.skip_unless_affordable(length, 3 * length)
    layer, u = S4D(3).to(dtype), torch.randn(1, 3, length).to(dtype)
    with torch.no_grad():
        out, _ = layer.to(fused_backend.device)(u.to(fused_backend.device))
        exact = by_the_equations(layer.to("cpu", torch.float64), u.double())
    assert out.dtype == dtype
    # Four stages round their results.
    assert relative_error(out, exact) <= 2 * torch.finfo(dtype).eps


def test_a_cast_to_half_precision_keeps_the_frequencies():
    layer, u = S4D(8, 128), torch.randn(2, 8, 500)
    exact = layer(u)[0]
    assert relative_error(layer.bfloat16()(u.bfloat16())[0], exact) <= 2 * torch.finfo(torch.bfloat16).eps


def test_state_dict_and_initial_values():
    torch.manual_seed(5)
    weights = S4D(6, 9, dt_min=0.01).state_dict()
    torch.manual_seed(5)
    D, uniform, C = torch.randn(6), torch.rand(6), torch.randn(6, 4, dtype=torch.complex64)
    convolution = torch.nn.Conv1d(6, 12, 1)
    expected = {
        "D": D,
        "kernel.C": torch.view_as_real(C),
        "kernel.log_dt": math.log(0.01) + uniform * math.log(10),
        "kernel.log_A_real": torch.full((6, 4), -math.log(2)),
        "kernel.A_imag": torch.tensor([0, 1, 2, 3.0]).expand(6, 4) * math.pi,
        "output_linear.0.weight": convolution.weight,
        "output_linear.0.bias": convolution.bias,
    }
    assert list(weights) == list(expected)
    torch.testing.assert_close(dict(weights), expected)


def test_optimiser_hints():
    def hints(**options):
        parameters = S4D(2, **options).named_parameters()
        return {name: parameter._optim for name, parameter in parameters if hasattr(parameter, "_optim")}

    dynamics = ["kernel.log_dt", "kernel.log_A_real", "kernel.A_imag"]
    assert hints() == {name: {"weight_decay": 0} for name in dynamics}
    assert hints(lr=1e-3) == {name: {"weight_decay": 0, "lr": 1e-3} for name in dynamics}
    assert hints(lr=0.0) == {}
    assert list(dict(S4D(2, lr=0.0).named_buffers())) == dynamics


def test_steps_continue_a_prefix(backend):
    layer, u = S4D(2, 8).to(backend.device), torch.randn(2, 2, 24, device=backend.device)
    rate = torch.tensor([0.5, 3.0], device=backend.device)
    with torch.no_grad():
        first, state = layer.step(u[..., 0], rate=rate)
        prefix, state = layer(u[..., 1:21], rate=rate, state=state)
        pieces = [first[..., None], prefix]
        for sample in u[..., 21:].unbind(2):
            out, state = layer.step(sample, state, rate)
            pieces.append(out[..., None])
        assert relative_error(torch.cat(pieces, 2), layer(u, rate=rate)[0]) <= OUTPUT_BOUND


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float64, 1e-8), (torch.float32, OUTPUT_BOUND)], ids=str)
def test_rate_equivariance(dtype, bound, backend):
    if backend.fused and dtype == torch.float64:
        pytest.skip("only the reference takes float64")
    layer, u = S4D(2).to(backend.device, dtype), torch.randn(2, 2, 30, device=backend.device, dtype=dtype)
    with torch.no_grad():
        out, state = layer(u, state=layer.default_state(2))
        fine, fine_state = layer(u.repeat_interleave(3, -1), rate=1 / 3, state=layer.default_state(2))
    assert relative_error(fine[..., 2::3], out) <= bound
    assert relative_error(fine_state, state) <= bound


def test_dropout_removes_whole_channels():
    layer, seen = S4D(40, 4, dropout=0.5, transposed=False), []
    layer.output_linear[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0] == 0))
    layer(torch.randn(5, 9, 40))
    assert torch.equal(seen[0].any(2), seen[0].all(2))
    assert 0.35 < seen[0].float().mean() < 0.65


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "output_linear", torch.nn.Identity()),
        lambda layer: layer.output_linear.__setitem__(0, torch.nn.Conv1d(3, 6, 3, padding=1)),
        lambda layer: layer.output_linear.__setitem__(0, torch.nn.Conv1d(3, 6, 1, groups=3)),
        lambda layer: layer.output_linear.register_forward_hook(lambda _, inputs, out: -out),
    ],
    ids=["replaced", "wider", "grouped", "hooked"],
)
def test_a_changed_output_layer_is_called(change):
    layer, u, seen = S4D(3, 4, transposed=False), torch.randn(2, 9, 3), []
    change(layer)
    layer.activation.register_forward_hook(lambda _, inputs, out: seen.append(out))
    torch.testing.assert_close(layer(u)[0], layer.output_linear(seen[0]).mT)


@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 3, 0)], ids=str)
def test_empty_inputs(shape):
    assert S4D(3)(torch.randn(shape))[0].shape == shape


@pytest.mark.usefixtures("fresh_compiler", "cpu_backend")
@pytest.mark.parametrize("transposed", [True, False])
def test_one_compilation_serves_every_length(transposed):
    layer = S4D(3, 8, transposed=transposed)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, length in enumerate((33, 64, 129)):
        u = torch.randn((4, 3, length) if transposed else (4, length, 3))
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert relative_error(compiled(u)[0], layer(u)[0]) <= OUTPUT_BOUND


@pytest.mark.usefixtures("cpu_backend")
def test_export():
    layer, u = S4D(3, 8), torch.randn(9, 3, 70)
    dims = {0: torch.export.Dim("batch"), 2: torch.export.Dim("length")}
    program = torch.export.export(layer, (torch.randn(2, 3, 33),), dynamic_shapes=(dims,))
    assert relative_error(program.module()(u)[0], layer(u)[0]) <= OUTPUT_BOUND


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: S4D(3)(torch.randn(2, 5, 3)), r"u has shape \(2, 5, 3\); expected \(batch, 3, length\)"),
        (lambda: S4D(3).step(torch.randn(2, 3, 1)), r"u has shape \(2, 3, 1\); expected \(batch, 3\)"),
        (lambda: S4D(3)(torch.randn(2, 3, 5).double()), "u has dtype torch.float64; expected torch.float32"),
        (lambda: S4D(3)(torch.randn(2, 3, 5), rate=0), "rate has the value 0; expected a positive"),
        (lambda: S4D(3).step(torch.randn(2, 3), S4D(3).default_state(1)), r"^state has shape \(1, 3, 32\)"),
        (lambda: S4D(3, 1), "d_state are 3 and 1"),
        (lambda: S4D(3, dt_min=0), "dt_min"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
