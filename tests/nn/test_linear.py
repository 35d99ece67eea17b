"""ops/linear.py against F.linear, at sizes that take its oneDNN path."""

import pytest
import torch
import torch.nn.functional as F

from ssmkernels.nn.linear import Linear
from ssmkernels.ops import linear as linear_module
from ssmkernels.ops.linear import linear
from tests.contract import layouts
from tests.contract.running import as_leaves, differentiate, random_gradient
from tests.contract.tolerance import OUTPUT_BOUND, relative_error

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs torch with oneDNN")


@pytest.fixture(autouse=True)
def _onednn_on_any_processor(monkeypatch):
    monkeypatch.setattr(linear_module, "_HAS_ONEDNN", True)


def make_inputs(rows=(3, 131), features=129, outputs=83):
    return {
        "x": torch.randn(*rows, features),
        "weight": torch.randn(outputs, features),
        "bias": torch.randn(outputs),
    }


def took_onednn(out):
    return "OneDnn" in out.grad_fn.name()


def ours(**tensors):
    out = linear(**tensors)
    assert took_onednn(out)
    return {"out": out}


def assert_like_torch(inputs, incoming=random_gradient, call=ours):
    results = differentiate(call, inputs, incoming)
    exact = differentiate(
        lambda x, weight, bias=None: {"out": F.linear(x, weight, bias)},
        {name: tensor.double() for name, tensor in inputs.items()},
        incoming,
    )
    for name, result in results.items():
        assert relative_error(result, exact[name]) <= OUTPUT_BOUND, name


@pytest.mark.parametrize(
    ("rows", "features", "outputs"),
    [
        ((393,), 129, 83),
        ((2, 3, 70), 129, 83),
        ((), 2001, 2003),
        ((1, 1), 2001, 2003),
        ((2001,), 1, 2003),
        ((2001,), 2003, 1),
    ],
    ids=str,
)
def test_shapes(rows, features, outputs):
    assert_like_torch(make_inputs(rows, features, outputs))


@pytest.mark.parametrize("incoming", [random_gradient, lambda _, out: out.new_ones(()).expand(out.shape)])
def test_weight_gradient_as_a_convolution(incoming, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert linear_module._suits_convolution(1030, 131, 129)
    assert_like_torch(make_inputs((2, 515), 129, 131), incoming)


def test_without_a_bias():
    inputs = make_inputs()
    del inputs["bias"]
    assert_like_torch(inputs)


def expanded(tensor, axes):
    return tensor[..., :1].expand(tensor.shape)


def rows_expanded(tensor, axes):
    return tensor[:1].expand(tensor.shape)


@pytest.mark.parametrize("target", ["x", "weight", "bias", "out"])
@pytest.mark.parametrize(
    "layout",
    [
        layouts.axes_reversed,
        layouts.every_other,
        layouts.sliced,
        layouts.misaligned,
        layouts.lazily_signed,
        expanded,
        rows_expanded,
    ],
)
@pytest.mark.parametrize("rows", [(393,), (3, 131)], ids=str)
def test_any_strides(rows, layout, target):
    def arrange(name, tensor):
        return layout(tensor, ("any",) * tensor.ndim) if name == target else tensor

    inputs = {name: arrange(name, tensor) for name, tensor in make_inputs(rows).items()}
    assert_like_torch(inputs, lambda name, out: arrange(name, random_gradient(name, out)))


def test_gradient_of_a_sum():
    assert_like_torch(make_inputs(), lambda _, out: out.new_ones(()).expand(out.shape))


@pytest.mark.parametrize("bias_shape", [(), (1,)], ids=str)
def test_a_bias_that_broadcasts(bias_shape):
    inputs = make_inputs() | {"bias": torch.randn(bias_shape)}
    assert_like_torch(inputs, call=lambda **tensors: {"out": linear(**tensors)})


def test_output_may_be_changed_in_place():
    assert_like_torch(make_inputs(), call=lambda **tensors: {"out": ours(**tensors)["out"].mul_(1)})


@pytest.mark.parametrize("name", ["x", "weight", "bias"])
def test_each_gradient_alone(name):
    inputs = make_inputs()
    leaf = inputs[name].requires_grad_()
    (actual,) = torch.autograd.grad(ours(**inputs)["out"].square().sum(), leaf)
    (expected,) = torch.autograd.grad(F.linear(*inputs.values()).square().sum(), leaf)
    assert relative_error(actual, expected) <= OUTPUT_BOUND


def test_second_derivative():
    inputs = make_inputs()

    def gradient_of_a_penalty(function):
        leaves = list(as_leaves(inputs).values())
        first = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)

    assert (
        max(map(relative_error, gradient_of_a_penalty(linear), gradient_of_a_penalty(F.linear)))
        <= OUTPUT_BOUND
    )


@pytest.mark.parametrize("reason", ["small", "float64", "autocast", "onednn_disabled"])
def test_torch_serves_everything_else(reason, monkeypatch):
    inputs = as_leaves(make_inputs((2,)) if reason == "small" else make_inputs())
    tensors = [tensor.double() if reason == "float64" else tensor for tensor in inputs.values()]
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", reason != "onednn_disabled")
    with torch.autocast("cpu", enabled=reason == "autocast"):
        out = linear(*tensors)
        assert not took_onednn(out)
        assert torch.equal(out, F.linear(*tensors))


def test_vmap():
    x, weight, bias = make_inputs((2, 393)).values()
    out = torch.vmap(linear, (0, None, None))(x, weight, bias)
    assert relative_error(out, F.linear(x, weight, bias)) <= OUTPUT_BOUND


@pytest.mark.parametrize(
    "wrong", [{"weight": torch.zeros(83, 128)}, {"bias": torch.zeros(82)}, {"bias": torch.zeros(83).double()}]
)
def test_mismatched_arguments_raise_as_in_torch(wrong):
    inputs = make_inputs() | wrong
    with pytest.raises(RuntimeError) as expected:
        F.linear(*inputs.values())
    with pytest.raises(RuntimeError) as actual:
        linear(**inputs)
    assert str(actual.value) == str(expected.value)


@pytest.mark.usefixtures("fresh_compiler")
def test_the_module_replaces_torchs_eager_and_compiled():
    theirs, layer, x = torch.nn.Linear(129, 83), Linear(129, 83), make_inputs()["x"]
    layer.load_state_dict(theirs.state_dict())
    assert took_onednn(layer(x))
    for call in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        assert relative_error(call(x), theirs(x)) <= OUTPUT_BOUND


def test_the_result_may_be_changed_in_place():
    x, weight = torch.randn(4, 64, 128, requires_grad=True), torch.randn(256, 128)
    (ours,) = torch.autograd.grad(linear(x, weight).mul_(2).sum(), x)
    torch.testing.assert_close(ours, 2 * weight.sum(0).expand_as(x), rtol=1e-4, atol=1e-4)
