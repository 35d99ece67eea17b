"""`nn.Mamba` on whole sequences, against upstream's layer on its reference scan."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import ssmkernels
from ssmkernels.nn import Mamba
from ssmkernels.ops import linear
from tests.contract.observers import bytes_kept, peak_bytes
from tests.contract.tolerance import assert_same_bits, relative_error
from tests.nn.mamba_helpers import assert_agree, in_pieces, make_layer, train_step

OPTIONS = [
    {},
    {"bias": True, "conv_bias": False, "d_conv": 7, "d_state": 5, "expand": 1.5, "dt_rank": 3},
    {"dt_init": "constant", "dt_scale": 0.5, "dt_min": 1e-5, "dt_max": 1e-2, "dt_init_floor": 1e-3},
]


def as_upstream(layer, upstream, **options):
    theirs = upstream().Mamba(layer.d_model, use_fast_path=False, **options)
    theirs.load_state_dict(layer.state_dict())
    return theirs


@pytest.mark.parametrize("options", [*OPTIONS, {"dtype": torch.bfloat16}, {"dtype": torch.float64}], ids=str)
def test_a_seed_gives_upstreams_layer(options, upstream):
    layers, next_draws = [], []
    for layer_type in (Mamba, upstream().Mamba):
        torch.manual_seed(3)
        layers.append(layer_type(34, **options))
        next_draws.append(torch.rand(1))
    ours, theirs = layers
    assert next_draws[0] == next_draws[1]
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    # In order, which an optimiser's saved state relies on, and with their tags.
    assert [(name, vars(p)) for name, p in ours.named_parameters()] == [
        (name, vars(p)) for name, p in theirs.named_parameters()
    ]
    assert all(getattr(ours, name) == value for name, value in vars(theirs).items() if name[0] != "_")
    assert repr(ours) == repr(theirs)
    if isinstance(ours.expand, int):  # Upstream cannot allocate otherwise.
        torch.testing.assert_close(*(layer.allocate_inference_cache(3, 9) for layer in layers))
    for method in ("step", "allocate_inference_cache", "_get_states_from_cache"):
        assert list(inspect.signature(getattr(ours, method)).parameters) == list(
            inspect.signature(getattr(theirs, method)).parameters
        )


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        *[((2, 21, 16), options) for options in OPTIONS[:2]],
        ((1, 1, 1), {"d_state": 1, "expand": 1, "d_conv": 1}),
        ((7, 1, 20), {"d_state": 40, "expand": 1, "d_conv": 2}),
        ((99, 1, 20), {"d_state": 40, "expand": 1, "d_conv": 2}),
        ((19, 35, 1), {"d_state": 40, "expand": 1, "d_conv": 2, "dt_rank": 2, "bias": True}),
        ((3, 35, 1), {"d_state": 40}),
    ],
    ids=str,
)
@pytest.mark.parametrize("separate_products", [False, True])
def test_outputs_and_gradients_are_upstreams(
    shape, options, separate_products, upstream, cpu_backend, monkeypatch
):
    if separate_products:
        monkeypatch.setattr(linear, "_SMALLEST_JOIN", 0)
    layer, x = make_layer(shape[2], **options), torch.randn(shape)
    assert_agree(train_step(layer, x), train_step(as_upstream(layer, upstream, **options), x))


@pytest.mark.parametrize("d_model", [8, 1])
def test_every_back_end(d_model, backend):
    layer, x = make_layer(d_model, d_state=4, expand=1), torch.randn(2, 9, d_model)
    results = train_step(copy.deepcopy(layer).to(backend.device), x.to(backend.device))
    with ssmkernels.backend("reference"):
        assert_agree(results, train_step(layer.double(), x.double()))


def test_the_output_bias_gets_its_gradient():
    layer = Mamba(16, bias=True)
    layer(torch.randn(2, 5, 16)).sum().backward()
    assert layer.out_proj.bias.grad.tolist() == [10] * 16


@pytest.mark.parametrize("shape", [(0, 5, 4), (2, 0, 4), (0, 5, 1), (2, 0, 1)])
def test_empty_inputs(shape):
    results = train_step(Mamba(shape[2], expand=1), torch.ones(shape))
    assert results["out"].shape == shape
    assert not any(result.any() for result in results.values())


@pytest.mark.parametrize("reverse", [False, True])
def test_packed_sequences_equal_separate_calls(reverse):
    layer, lengths = make_layer(), [1, 2, 61, 65]
    x = torch.cat([torch.randn(1, 129, 16), torch.full((1, 7, 16), 1e4)], 1)
    seq_idx = torch.tensor([0, 1, 2, 3, -1]).repeat_interleave(torch.tensor([*lengths, 7]))[None]

    def alone(piece):
        return layer(piece.flip(1)).flip(1) if reverse else layer(piece)

    assert_agree(
        train_step(layer, x, lambda x: layer(x, seq_idx=seq_idx, reverse=reverse)[:, :129]),
        train_step(layer, x, lambda x: torch.cat([alone(part) for part in x[:, :129].split(lengths, 1)], 1)),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("d_model", [16, 1])
def test_half_precision(dtype, autocast, d_model, monkeypatch):
    monkeypatch.setattr(linear, "_SMALLEST_JOIN", 0)
    layer, x = make_layer(d_model, expand=1).to(dtype).float(), torch.randn(4, 40, d_model).to(dtype).float()
    exact = train_step(layer, x)
    if autocast:
        results = train_step(layer, x, torch.autocast("cpu", dtype)(layer))
    else:
        results = train_step(layer.to(dtype), x.to(dtype))
    assert results["out"].dtype == dtype
    for name in ("out", "d_x"):
        assert relative_error(results[name], exact[name]) <= 2 * torch.finfo(dtype).eps, name


def test_checkpoint_lvl_changes_only_the_memory(cpu_backend):
    keeping, x = make_layer(), torch.randn(2, 100, 16)
    recomputing = make_layer(checkpoint_lvl=1)
    recomputing.load_state_dict(keeping.state_dict())
    assert_same_bits(train_step(recomputing, x), train_step(keeping, x))
    assert (
        bytes_kept(lambda: keeping(x)) - bytes_kept(lambda: recomputing(x)) == 2 * keeping.expand * x.nbytes
    )


def test_recomputation_uses_the_weights_of_the_forward_pass():
    host, layer, x = make_layer(checkpoint_lvl=1), make_layer(), torch.randn(2, 9, 16)
    weights = dict(layer.named_parameters())
    borrowed = train_step(layer, x, lambda x: torch.func.functional_call(host, weights, x))
    assert_agree(borrowed, train_step(layer, x))


def test_one_channel_needs_no_tensor_of_all_states(cpu_backend):
    layer, x = Mamba(1, d_state=256, expand=1), torch.randn(64, 256, 1)
    assert peak_bytes(lambda: train_step(layer, x), x.device) < 256 * x.nbytes / 2


def test_one_token_needs_no_tensor_of_all_states(cpu_backend):
    layer, x = Mamba(4, d_state=256, expand=1), torch.randn(4000, 1, 4)
    assert peak_bytes(lambda: train_step(layer, x), x.device) < 4000 * 256 * x.itemsize / 2


class LowRankAdapter(nn.Module):
    """As in peft, `weight` and `bias` are those of the base layer."""

    def __init__(self, base):
        super().__init__()
        self.base, self.update = base, 0.2 * torch.randn_like(base.weight)

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return torch.func.functional_call(self.base, {"weight": self.base.weight + self.update}, x)


def adapt(layer, name):
    setattr(layer, name, adapter := LowRankAdapter(getattr(layer, name)))
    return adapter.weight + adapter.update


def hook(layer, name):
    getattr(layer, name).register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    return 2 * getattr(layer, name).weight


def replace_forward(layer, name):
    module = getattr(layer, name)
    module.forward = lambda x: type(module).forward(module, 2 * x)
    return 2 * module.weight


def prune_then_train(layer, name):
    module = prune.random_unstructured(getattr(layer, name), "weight", 0.3)
    module.weight_orig.mul_(2)
    return module.weight_orig * module.weight_mask


def parametrise(layer, name):
    module = parametrizations.weight_norm(getattr(layer, name))
    module.parametrizations.weight.original0.mul_(2)
    return module.weight


@pytest.mark.parametrize("change", [adapt, hook, replace_forward, prune_then_train, parametrise])
@pytest.mark.parametrize("name", ["in_proj", "conv1d", "x_proj", "dt_proj", "out_proj"])
@torch.no_grad()
def test_changes_to_a_submodule_count(name, change):
    layer, x = make_layer(bias=True), torch.randn(2, 9, 16)
    merged = copy.deepcopy(layer)
    getattr(merged, name).weight.copy_(change(layer, name))
    assert_agree(
        {"out": layer(x), "cached": in_pieces(layer, x, [2, 1, 5, 1])},
        dict.fromkeys(["out", "cached"], merged(x)),
    )


@pytest.mark.filterwarnings("ignore:.*(quantiz|deprecated)")
@torch.no_grad()
def test_dynamic_quantisation():
    layer, x = make_layer(), torch.randn(2, 9, 16)
    quantised = torch.ao.quantization.quantize_dynamic(layer)
    for out in (quantised(x), in_pieces(quantised, x, [7, 1, 1])):
        assert 1e-3 < relative_error(out, layer(x)) < 0.2


@pytest.mark.parametrize("d_model", [16, 1])
def test_one_compilation_serves_every_length(d_model, cpu_backend, fresh_compiler):
    layer = make_layer(d_model, expand=1, checkpoint_lvl=1)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, length in enumerate((33, 64, 129)):
        x = torch.randn(3, length, d_model)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_agree(train_step(layer, x, compiled), train_step(layer, x))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, cpu_backend, fresh_compiler):
    layer, x = make_layer(d_state=20), torch.randn(2, 70, 16)
    dims = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    program = torch.export.export(layer, (torch.randn(3, 33, 16),), dynamic_shapes=[dims], strict=strict)
    assert_agree({"out": program.module()(x)}, {"out": layer(x)})
    assert "ssmkernels.causal_conv1d" in program.graph_module.code


def test_a_compiled_layer_uses_both_kernels(cpu_backend, fresh_compiler):
    graphs = []
    torch.compile(Mamba(16), backend=lambda graph, _: graphs.append(graph.code) or graph)(
        torch.randn(2, 5, 16)
    )
    (code,) = graphs
    assert "ssmkernels.causal_conv1d" in code and "ssmkernels.selective_scan" in code


def test_the_meta_device():
    assert Mamba(16, device="meta")(torch.empty(2, 3, 16, device="meta")).shape == (2, 3, 16)


@pytest.mark.parametrize(
    "options",
    [
        {"d_model": 0},
        {"d_state": 2.5},
        {"d_conv": 0},
        {"expand": 0.01},
        {"expand": "two"},
        {"dt_rank": "full"},
        {"dt_min": 0},
        {"dt_init": "normal"},
        {"checkpoint_lvl": 2},
    ],
    ids=str,
)
def test_the_constructor_names_a_wrong_argument(options):
    error = NotImplementedError if "dt_init" in options else ValueError
    with pytest.raises(error, match=f"^{next(iter(options))} .*expected"):
        Mamba(**{"d_model": 8} | options)


def test_forward_names_a_wrong_argument():
    layer, x = Mamba(8), torch.ones(2, 3, 8)
    with pytest.raises(ValueError, match=r"^hidden_states has shape \(3, 8\); expected \(batch, length, 8\)"):
        layer(x[0])
    with pytest.raises(ValueError, match=r"^seq_idx has shape \(3,\); expected \(2, 3\)"):
        layer(x, seq_idx=torch.arange(3))
    with pytest.raises(TypeError, match=r"^inference_params is a Tensor; expected an InferenceParams"):
        layer(x, torch.ones(2, 3))
    wrong_dtype = r"^hidden_states has dtype torch.b?float\d+; expected torch.float32"
    with pytest.raises(TypeError, match=wrong_dtype):
        layer(x.bfloat16())
    with pytest.raises(TypeError, match=wrong_dtype), torch.autocast("cpu"):
        layer(x.double())
    with pytest.raises(TypeError, match=wrong_dtype), torch.no_grad():
        layer.step(x[:, :1].double(), *layer.allocate_inference_cache(2, 1))
    hook(layer, "conv1d")
    with pytest.raises(ValueError, match=r"^seq_idx is given, but conv1d is wrapped or hooked"):
        layer(x, seq_idx=torch.zeros(2, 3, dtype=torch.int32))
