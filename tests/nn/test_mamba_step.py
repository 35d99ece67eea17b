"""`Mamba.step` on its fused kernels, against the layer's pass over a whole sequence in float64."""

import copy

import pytest
import torch

import ssmkernels
from ssmkernels.nn import Mamba
from tests.contract import layouts
from tests.contract.observers import OperatorLog
from tests.contract.steps import assert_accurate

LAYERS = {
    "usual": {"d_model": 16},
    "odd": {"d_model": 7, "d_state": 5, "d_conv": 3, "expand": 3, "bias": True},
    "least": {"d_model": 1, "d_state": 1, "d_conv": 1, "expand": 1, "conv_bias": False},
    "long_rows": {"d_model": 2, "d_state": 130, "d_conv": 6, "dt_rank": 131, "expand": 1},
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def make(backend, batch=1, dtype=torch.float32, **sizes):
    """A layer with no constant parameter, its token and its states."""
    layer = Mamba(**sizes or LAYERS["usual"], device=backend.device, dtype=dtype)
    for parameter in (layer.A_log, layer.D, layer.dt_proj.bias):
        parameter.normal_()
    states = [state.normal_() for state in layer.allocate_inference_cache(batch, 1)]
    return layer, torch.randn(batch, 1, layer.d_model, device=backend.device, dtype=dtype), *states


def check(layer, token, *states, step=None):
    exact_states = [state.to(torch.float64, copy=True) for state in states]
    with ssmkernels.backend("reference"), torch.enable_grad():  # With gradients, a step is a short sequence.
        exact = copy.deepcopy(layer).double().step(token.double(), *exact_states)
    for actual, expected in zip((step or layer.step)(token, *states), exact, strict=True):
        assert actual.dtype == token.dtype
        assert_accurate(actual, expected.detach())


def operators_of(layer, *arguments):
    with OperatorLog() as log:
        layer.step(*arguments)
    return [operator.name().removeprefix("ssmkernels::") for operator, *_ in log.calls]


@pytest.mark.parametrize("sizes", LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize("batch", [0, 1, 2])
def test_sizes(batch, sizes, backend):
    check(*make(backend, batch, **sizes))


@pytest.mark.parametrize("batch", [1, 3, 9])
def test_many_channels(batch, fused_backend):
    fused_backend.skip_unless_affordable(batch, 1100**2)
    check(*make(fused_backend, batch, d_model=1100))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rounds_only_the_results(dtype, fused_backend):
    check(*make(fused_backend, dtype=dtype))


@pytest.mark.parametrize("layout", [layouts.every_other, layouts.axes_reversed, layouts.fenced])
def test_layouts(layout, fused_backend):
    layer, *tensors = make(fused_backend, 1 if fused_backend.for_gpu else 2, **LAYERS["odd"])
    for parameter in layer.parameters():
        parameter.data = layout(parameter.data, None)
    check(layer, *[layout(tensor, None) for tensor in tensors])


def test_changed_weights_count_at_once(fused_backend):
    layer, *tensors = make(fused_backend, **LAYERS["odd"])
    check(layer, *tensors)
    for parameter in layer.parameters():
        parameter.data.mul_(0.5)
    layer.A_log.data = layer.A_log + 1
    check(layer, *tensors)


def test_what_the_fused_kernels_cannot_do_is_composed(cpu_backend):
    composed = ["causal_conv1d_update", "selective_state_update"]
    layer, *tensors = make(cpu_backend)
    assert operators_of(layer, *tensors) == ["mamba_token"]
    assert operators_of(*make(cpu_backend, 9)) == composed
    with torch.autocast("cpu"):
        assert operators_of(layer, *tensors) == composed
    layer.x_proj.register_forward_hook(lambda module, inputs, out: 2 * out)
    assert operators_of(layer, *tensors) == composed
    check(layer, *tensors)


@pytest.mark.parametrize("where", ["subclass", "class", "instance"])
def test_an_override_of_rates_counts(where, fused_backend, monkeypatch):
    def rates(self):
        return -self.A_log.sigmoid()

    layer, *tensors = make(fused_backend, **LAYERS["odd"])
    if where == "subclass":
        layer.__class__ = type("Bounded", (Mamba,), {"rates": rates})
    elif where == "class":
        monkeypatch.setattr(Mamba, "rates", rates)
    else:
        layer.rates = rates.__get__(layer)
    check(layer, *tensors)


def test_a_parameter_of_the_wrong_shape_is_refused(fused_backend):
    layer, *tensors = make(fused_backend)
    layer.step(*tensors)
    layer.out_proj.weight.data = layer.out_proj.weight[:, 1:]
    with pytest.raises(ValueError, match=r"^out_weight has shape \(16, 31\); expected \(16, 32\)"):
        layer.step(*tensors)


def test_tracing(cpu_backend, fresh_compiler):
    layer, *tensors = make(cpu_backend)
    check(layer, *tensors, step=torch.compile(layer.step, fullgraph=True, backend="aot_eager"))
    with OperatorLog() as log:
        layer.requires_grad_(False).step(*tensors)
    ((operator, arguments, _),) = log.calls
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_cuda_graph(gpu_backend):
    layer, *tensors = make(gpu_backend)
    layer.step(*tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = layer.step(*tensors)
    for _ in range(2):
        check(layer, *tensors, step=lambda *_: (graph.replay(), results)[1])
