"""The norms, `Block`, the references and `cpp_functions`, against upstream's own code."""

import functools

import pytest
import torch
from torch import nn

import bench.upstream
import ssmkernels
from ssmkernels.compat import cpp_functions, norms, references
from ssmkernels.compat.block import Block
from tests.contract.running import differentiate, random_gradient

NORMS = "mamba_ssm.ops.triton.layer_norm"


@pytest.fixture
def source(upstream):
    upstream()
    return bench.upstream.module


def named(function, **options):
    def call(**tensors):
        results = function(**tensors, **options)
        return {f"out{i}": out for i, out in enumerate(results if isinstance(results, tuple) else [results])}

    return call


def draw_for_norm(*names):
    shapes = {"x": (2, 5, 12), "residual": (2, 5, 12), "x1": (2, 5, 12), "rowscale": (2, 5)}
    return {name: torch.randn(shapes.get(name, (12,))) for name in ("x", "weight", "bias", *names)}


@pytest.mark.parametrize("kind", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("prenorm", [False, True])
@pytest.mark.parametrize("extras", [(), ("residual", "rowscale"), ("residual", "x1", "weight1", "bias1")])
def test_norms(source, kind, prenorm, extras):
    tensors, options = draw_for_norm(*extras), {"prenorm": prenorm, "eps": 0.1}
    torch.testing.assert_close(
        differentiate(named(getattr(norms, f"{kind}_fn"), **options), tensors),
        differentiate(named(getattr(source(NORMS), f"{kind}_ref"), **options), tensors),
    )


def test_dropout_returns_its_masks(source):
    tensors, options = draw_for_norm("x1", "residual"), {"dropout_p": 0.4, "prenorm": True}
    *results, kept, kept1 = norms.rms_norm_fn(**tensors, **options, return_dropout_mask=True)
    assert 0.4 < kept.float().mean() < 0.8 and not torch.equal(kept, kept1)
    expected = source(NORMS).rms_norm_ref(**tensors, **options, dropout_mask=kept, dropout_mask1=kept1)
    torch.testing.assert_close(results, expected)


@pytest.mark.parametrize(
    ("given", "in_fp32", "kept"),
    [
        (None, False, torch.bfloat16),
        (None, True, torch.float32),
        (torch.float32, False, torch.float32),
        (torch.bfloat16, True, torch.bfloat16),
    ],
)
def test_the_residual_has_the_dtype_that_upstreams_kernel_gives_it(given, in_fp32, kept):
    x = torch.randn(3, 8, dtype=torch.bfloat16)
    out, residual = norms.RMSNorm(8)(x, given and x.to(given), prenorm=True, residual_in_fp32=in_fp32)
    assert (out.dtype, residual.dtype) == (torch.bfloat16, kept)


def test_rms_norm_drops_only_in_training():
    norm, x = norms.RMSNorm(64, dropout_p=0.5), torch.randn(4, 64)
    assert (norm(x) == 0).any()
    torch.testing.assert_close(norm.eval()(x), nn.RMSNorm(64, eps=1e-5)(x))


def test_a_norm_names_a_wrong_argument():
    with pytest.raises(ValueError, match=r"^residual has shape \(12,\); expected \(2, 5, 12\)"):
        norms.layer_norm_fn(**draw_for_norm(), residual=torch.ones(12))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize("mlp", [nn.Identity, lambda dim: nn.Linear(dim, dim)], ids=["no_mlp", "mlp"])
def test_block(source, upstream, monkeypatch, fused, rms, mlp):
    # Upstream's norms are Triton kernels, so its Block runs unfused here, on its reference norm.
    their_norms = source(NORMS)
    reference = their_norms.rms_norm_ref
    monkeypatch.setattr(their_norms, "rms_norm_fn", lambda *a, residual_in_fp32, **k: reference(*a, **k))
    torch.manual_seed(1)
    their_norm = their_norms.RMSNorm if rms else nn.LayerNorm
    theirs = source("mamba_ssm.modules.block").Block(8, upstream().Mamba, mlp, their_norm)
    torch.manual_seed(1)
    ours = Block(8, ssmkernels.nn.Mamba, mlp, norms.RMSNorm if rms else nn.LayerNorm, fused)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    x = torch.randn(2, 5, 8)
    for tensors in ({"hidden_states": x}, {"hidden_states": x, "residual": torch.randn_like(x)}):
        torch.testing.assert_close(differentiate(named(ours), tensors), differentiate(named(theirs), tensors))


def test_block_decodes_from_its_cache():
    block, x = (
        Block(8, functools.partial(ssmkernels.nn.Mamba, layer_idx=0), nn.Identity),
        torch.randn(2, 3, 8),
    )
    cache = ssmkernels.nn.InferenceParams(
        3, 2, 1, key_value_memory_dict={0: block.allocate_inference_cache(2, 3)}
    )
    with torch.no_grad():
        steps = [block(token, inference_params=cache)[0] for token in x.split(1, 1)]
        torch.testing.assert_close(torch.cat(steps, 1), block(x)[0])


def test_references_take_upstreams_positional_arguments(source):
    def draw(*shapes):
        return [torch.rand(shape) for shape in shapes]

    scan, convolution = "mamba_ssm.ops.selective_scan_interface", "causal_conv1d.causal_conv1d_interface"
    sequence, token = (2, 6, 5), (2, 6)
    for module, name, arguments in [
        (scan, "selective_scan_ref", draw(sequence, sequence, (6, 3), (2, 3, 5), (2, 3, 5), 6)),
        (convolution, "causal_conv1d_ref", [*draw(sequence, (6, 4), 6, (2, 6, 3)), True, None, "silu"]),
        (convolution, "causal_conv1d_update_ref", [*draw(token, (2, 6, 4), (6, 4), 6), "silu"]),
        (
            "mamba_ssm.ops.triton.selective_state_update",
            "selective_state_update_ref",
            draw((2, 6, 3), token, token, (6, 3), (2, 3), (2, 3), 6, token, 6),
        ),
    ]:
        copies = [a.clone() if isinstance(a, torch.Tensor) else a for a in arguments]
        torch.testing.assert_close(
            getattr(references, name)(*copies), getattr(source(module), name)(*arguments)
        )


def test_cpp_functions(upstream):
    shapes = {"x": (2, 6, 5), "weight": (6, 4), "bias": (6,), "initial_states": (2, 6, 3)}
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    expected = differentiate(
        named(upstream().causal_conv1d_fn, return_final_states=True, activation="silu"), tensors
    )
    x, weight, bias, states = tensors.values()
    final, dx = torch.empty_like(states), torch.empty_like(x)
    out = cpp_functions.causal_conv1d_fwd_function(x, weight, bias, None, states, final, True)
    d_out, d_final = random_gradient("out0", out), random_gradient("out1", final)
    with torch.no_grad():
        gradients = cpp_functions.causal_conv1d_bwd_function(
            x, weight, bias, d_out, None, states, d_final, dx, True, True
        )
    assert gradients[0] is dx
    torch.testing.assert_close([out, final, *gradients], list(expected.values()))
    stepped = cpp_functions.causal_conv1d_update_function(x, states, weight, bias, True, None, None)
    torch.testing.assert_close((stepped, states), (out, final))
