"""`nn.Mamba` with a cache: prefill, steps, and pieces of any length."""

import pytest
import torch

from ssmkernels.nn import InferenceParams, Mamba
from tests.contract.tolerance import relative_error
from tests.nn.mamba_helpers import assert_agree, in_pieces, make_layer, train_step


@pytest.mark.parametrize("lengths", [[2] + [1] * 62, [1, 1, 2, 0, 40, 1, 3, 16], [0, 64]], ids=len)
@pytest.mark.parametrize("options", [{}, {"d_conv": 1}, {"d_model": 1, "expand": 1, "d_conv": 6}], ids=str)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_pieces_equal_the_whole(lengths, options, mode):
    layer = make_layer(**options)
    x = torch.randn(2, 64, layer.d_model)
    with mode():
        assert relative_error(in_pieces(layer, x, lengths), layer(x)) <= 1e-5


@pytest.mark.parametrize("prompt", [2, 9])
@torch.no_grad()
def test_the_cache_holds_what_upstreams_does(prompt, upstream):
    ours, theirs = make_layer(), upstream().Mamba(16, layer_idx=0)
    theirs.load_state_dict(ours.state_dict())
    x, results = torch.randn(2, prompt + 1, 16), []
    for layer in (ours, theirs):
        # A prefill overwrites whatever the cache holds, in place.
        states = [state.fill_(torch.nan) for state in layer.allocate_inference_cache(2, 99)]
        out = in_pieces(layer, x, [prompt, 1], InferenceParams(99, 2, key_value_memory_dict={0: states}))
        results.append({"out": out, "conv_state": states[0], "ssm_state": states[1]})
    assert_agree(*results)


def test_step_returns_the_states_that_it_was_given():
    layer = make_layer()
    states = layer.allocate_inference_cache(2, 1)
    out, *returned = layer.step(torch.randn(2, 1, 16), *states)
    assert out.shape == (2, 1, 16)
    assert all(a is b and a.any() and not a.requires_grad for a, b in zip(returned, states, strict=True))


@pytest.mark.parametrize("length", [1, 5])
def test_gradients_reach_the_tokens_of_a_piece_after_the_cache_has_moved_on(length):
    layer, prompt, x = make_layer(), torch.randn(2, 6, 16), torch.randn(2, length, 16)
    cached = train_step(
        layer, x, lambda x: in_pieces(layer, torch.cat([prompt, x, prompt], 1), [6, length, 6])[:, 6:-6]
    )
    whole = train_step(layer, x, lambda x: layer(torch.cat([prompt, x], 1))[:, 6:])
    assert_agree(*({name: results[name] for name in ("out", "d_x")} for results in (cached, whole)))


@torch.no_grad()
def test_prompts_padded_on_the_left():
    layer, x, cache = make_layer(), torch.randn(2, 8, 16), InferenceParams(8, 2)
    layer(x[:, :6], cache, seq_idx=torch.tensor([[0] * 6, [-1] * 4 + [0] * 2]))
    cache.seqlen_offset = 6
    expected = torch.cat([layer(x[:1])[:, -2:], layer(x[1:, 4:])[:, -2:]])
    assert_agree({"out": in_pieces(layer, x[:, 6:], [1, 1], cache)}, {"out": expected})


@torch.no_grad()
def test_reset_starts_a_new_sequence():
    layer, x, cache = (
        make_layer(),
        torch.randn(2, 4, 16),
        InferenceParams(4, 2, lengths_per_sample=torch.ones(2)),
    )
    first = in_pieces(layer, x, [3, 1], cache)
    cache.reset(4, 2)
    assert torch.equal(in_pieces(layer, x, [3, 1], cache), first)
    assert not cache.lengths_per_sample.any()


@pytest.mark.parametrize("cache_dtype", [None, torch.float32], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_half_precision(cache_dtype, autocast):
    layer, x = make_layer().bfloat16().float(), torch.randn(2, 12, 16).bfloat16().float()
    exact = layer(x)
    if not autocast:
        layer, x = layer.bfloat16(), x.bfloat16()
    cache = InferenceParams(
        12, 2, key_value_memory_dict={0: layer.allocate_inference_cache(2, 12, cache_dtype)}
    )
    with torch.autocast("cpu", enabled=autocast):
        out = in_pieces(layer, x, [4, 1, 5, 1, 1], cache)
    assert out.dtype == torch.bfloat16
    assert relative_error(out, exact) <= 2 * torch.finfo(torch.bfloat16).eps


@torch.no_grad()
def test_errors_name_the_argument():
    layer, x = make_layer(), torch.ones(2, 3, 16)
    conv_state, ssm_state = layer.allocate_inference_cache(2, 3)
    with pytest.raises(ValueError, match=r"^hidden_states has shape \(2, 3, 16\); expected \(2, 1, 16\)"):
        layer.step(x, conv_state, ssm_state)
    with pytest.raises(ValueError, match=r"^ssm_state has shape \(1, 32, 16\); expected \(2, 32, 16\)"):
        layer.step(x[:, :1], conv_state, ssm_state[:1])
    assert not conv_state.any()
    with pytest.raises(ValueError, match=r"^conv_state has shape \(2, 32, 4\); expected \(1, 32, 4\)"):
        layer(x[:1], InferenceParams(3, 2, key_value_memory_dict={0: (conv_state, ssm_state)}))
    with pytest.raises(ValueError, match=r"^reverse is True"):
        layer(x, InferenceParams(3, 2), reverse=True)
    with pytest.raises(ValueError, match=r"^layer_idx is None"):
        Mamba(16)(x, InferenceParams(3, 2))
