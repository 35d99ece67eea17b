"""What the contract suite cannot know about `causal_conv1d_fn`, against `F.conv1d` in float64."""

import functools

import pytest
import torch
import torch.nn.functional as F

from ssmkernels import causal_conv1d_fn
from tests.contract import layouts
from tests.contract.running import differentiate, draw_gradient
from tests.contract.tolerance import assert_same_bits, float32_bound, relative_error, widen

both_layouts = pytest.mark.parametrize("layout", ["time_last", "channel_last"])


def in_layout(tensor, layout):
    return tensor.mT.contiguous().mT if layout == "channel_last" else tensor.contiguous()


def draw(backend, layout, shape=(2, 8, 33), width=4, states=False):
    batch, channels, length = shape
    backend.skip_unless_affordable(batch * length, batch * channels * length)
    tensors = {
        "x": in_layout(torch.randn(shape), layout),
        "weight": torch.randn(channels, width),
        "bias": torch.randn(channels),
    }
    if states:
        tensors["initial_states"] = in_layout(torch.randn(batch, channels, width - 1), layout)
    return {name: tensor.to(backend.device) for name, tensor in tensors.items()}


def ids(backend, rows):
    return {"seq_idx": torch.as_tensor(rows).to(backend.device, torch.int32)}


def ours(**tensors):
    out, final_states = causal_conv1d_fn(**tensors, return_final_states=True, activation="silu")
    return {"out": out, "final_states": final_states}


def by_conv1d(x, weight, bias, initial_states=None, seq_idx=None):
    """One `F.conv1d` for each id, on the samples that have it."""
    history = weight.shape[1] - 1
    samples = F.pad(x, (history, 0)) if initial_states is None else torch.cat([initial_states, x], 2)
    seq_idx = torch.zeros_like(x[:, :1], dtype=torch.int32) if seq_idx is None else seq_idx[:, None]
    sample_ids = torch.cat([seq_idx[..., :1].expand(-1, -1, history), seq_idx], 2)
    out = final_states = 0
    for number in seq_idx[seq_idx >= 0].unique():
        own = samples.where(sample_ids == number, 0)
        out = F.silu(F.conv1d(own, weight[:, None], bias, groups=len(weight))).where(seq_idx == number, out)
        final_states = own[..., x.shape[2] :].where(seq_idx[..., -1:] == number, final_states)
    return {"out": out, "final_states": final_states}


def assert_equals_conv1d(tensors, d_out_layout=None, call=ours):
    def incoming(name, output):
        # Values that every dtype holds exactly.
        gradient = draw_gradient(name, output).bfloat16().to(output)
        return in_layout(gradient, d_out_layout) if d_out_layout else torch.empty_like(output).copy_(gradient)

    results = differentiate(call, tensors, incoming)
    exact = differentiate(
        by_conv1d, {name: widen(tensor.cpu()) for name, tensor in tensors.items()}, incoming
    )
    for name, result in results.items():
        rounding = relative_error(exact[name].to(result.dtype), exact[name])
        assert relative_error(result, exact[name]) <= max(float32_bound(name), 2 * rounding), name


@both_layouts
@pytest.mark.parametrize("length", [3, 33])
@pytest.mark.parametrize("width", [1, 5, 8, 31])
def test_any_width(width, length, layout, backend):
    assert_equals_conv1d(draw(backend, layout, (2, 4, length), width))


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
@pytest.mark.parametrize("contiguous", [False, True], ids=["sliced", "contiguous"])
def test_a_slice_of_a_projection_with_odd_strides(contiguous, packed, backend):
    x = torch.randn(2, 33, 21).to(backend.device, torch.bfloat16)[..., 3:13].mT
    tensors = draw(backend, "time_last", x.shape) | {"x": x.contiguous() if contiguous else x}
    assert_equals_conv1d(tensors | ids(backend, torch.arange(66).view(2, 33) // 7) if packed else tensors)


@both_layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("d_out_layout", ["time_last", "channel_last"])
def test_whole_vectors_with_a_gradient_in_either_layout(d_out_layout, dtype, layout, fused_backend):
    tensors = draw(fused_backend, layout, (2, 4, 32))
    assert_equals_conv1d(tensors | {"x": tensors["x"].to(dtype)}, d_out_layout)


@both_layouts
def test_results_keep_the_layout_of_half_a_projection(layout, backend):
    tensors = draw(backend, layout, (2, 4, 5))
    x = in_layout(torch.randn(2, 8, 5, device=backend.device), layout)[:, :4]
    out, final_states = ours(**tensors | {"x": x}).values()
    assert out.stride() == tensors["x"].stride()
    assert final_states.stride() == (12, 1, 4)


@pytest.mark.parametrize(
    ("layout", "shape", "width"),
    [
        ("channel_last", (37, 132, 1), 2),
        ("channel_last", (23, 70, 3), 4),
        ("channel_last", (1, 130, 97), 4),
        ("channel_last", (2, 17, 161), 40),
        ("time_last", (23, 17, 7), 4),
        ("time_last", (9, 1, 70), 2),
        ("time_last", (1, 2, 1025), 4),
        ("time_last", (2, 3, 20), 33),
    ],
    ids=str,
)
@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
def test_states_on_the_edges_of_tiles(layout, shape, width, packed, fused_backend):
    if fused_backend.emulated and (width > 4 or not packed):
        pytest.skip("smaller cases cover this form of the Triton kernels; needs a GPU")
    tensors = draw(fused_backend, layout, shape, width, states=True)
    recurring = torch.randint(-1, 3, (shape[0], shape[2]))
    assert_equals_conv1d(tensors | ids(fused_backend, recurring) if packed else tensors)


@both_layouts
@pytest.mark.parametrize(("width", "huge"), [(4, False), (4, True), (7, False), (9, True)])
def test_triton_launches_meant_for_large_inputs(width, huge, layout, fused_backend, monkeypatch):
    """Threads that take several turns, across the ends of sequences, and 64-bit numbers for segments."""
    if fused_backend.name != "triton":
        pytest.skip("only Triton has these launches")
    monkeypatch.setattr("ssmkernels.ops.causal_conv1d.triton_plan._ENOUGH_PROGRAMS", 1)
    monkeypatch.setattr("ssmkernels.ops.causal_conv1d.triton_plan._HUGE_TOKENS", 0 if huge else 2**30)
    # Launches are cached by shape, so each case has one of its own.
    shape = (3, 4, 100 + huge) if layout == "time_last" else (3, 36, 30 + huge)
    assert_equals_conv1d(draw(fused_backend, layout, shape, width, states=True))


@both_layouts
def test_enough_tiles_for_every_thread_and_several_sums(layout, fused_backend):
    tensors = draw(fused_backend, layout, (5, 150, 4100), states=True)
    assert_equals_conv1d(tensors)
    assert_same_bits(differentiate(ours, tensors), differentiate(ours, tensors))


@both_layouts
def test_the_number_of_threads_changes_no_bit(layout, cpu_backend, monkeypatch):
    tensors = draw(cpu_backend, layout, (5, 150, 1100))
    results = []
    for threads in (1, 2, 7):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(differentiate(ours, tensors))
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])


@pytest.mark.parametrize("length", [63, 64, 65, 127, 129, 257])
def test_channel_last_reads_nothing_past_the_end(length, fused_backend):
    tensors = draw(fused_backend, "time_last", (1, 8, length))
    tensors["x"] = layouts.fenced(tensors["x"].mT.contiguous(), None).mT
    boundary_on_the_last_token = (torch.arange(length, device=fused_backend.device) == length - 1).long()
    assert_equals_conv1d(tensors | {"seq_idx": layouts.fenced(boundary_on_the_last_token[None], None)})


def test_channel_last_offsets_beyond_32_bits(fused_backend):
    tensors = draw(fused_backend, "time_last", (3, 8, 8))
    assert_equals_conv1d(tensors | {"x": layouts.far_apart(tensors["x"].bfloat16().mT, 0).mT})


def test_which_samples_count_for_an_id(backend):
    x = torch.tensor([[[1.0, 2, 3, 4, 5, 6]]], device=backend.device)
    weight, bias = x.new_tensor([[100, 10, 1]]), x.new_tensor([0.5])
    options = {"initial_states": x.new_tensor([[[7, 8]]]), "return_final_states": True}

    def convolve(*row):
        return [
            r.flatten().tolist() for r in causal_conv1d_fn(x, weight, bias, **ids(backend, [row]), **options)
        ]

    assert convolve(4, 4, 0, 4, -1, 4) == [[781.5, 812.5, 3.5, 204.5, 0, 406.5], [0, 6]]
    assert convolve(-1, 0, 0, 0, -2, -2) == [[0, 2.5, 23.5, 234.5, 0, 0], [0, 0]]


@both_layouts
@pytest.mark.parametrize("width", [4, 9])
def test_nan_in_padding_reaches_nothing(width, layout, backend):
    row = [-1] * 2 + [0] * 9 + [-1] + [1] * 5 + [-1] * 2
    tensors = draw(backend, layout, (1, 8, len(row)), width, states=True) | ids(backend, [row])
    padding = tensors["seq_idx"][:, None] < 0

    def results(filler):
        def incoming(name, output):
            gradient = draw_gradient(name, output).to(output)
            return gradient.masked_fill(padding, filler) if name == "out" else gradient

        spoiled = {"x": tensors["x"].clone().masked_fill_(padding, filler)}
        spoiled["initial_states"] = torch.full_like(tensors["initial_states"], filler)
        return differentiate(ours, tensors | spoiled, incoming)

    assert_same_bits(results(torch.nan), results(0.0))


def test_packed_pieces_hand_their_states_on(backend):
    tensors = draw(backend, "channel_last", (1, 8, 12)) | ids(backend, [[0] * 5 + [1] * 7])

    def in_pieces(x, seq_idx, **filter_):
        first = ours(x=x[..., :6], seq_idx=seq_idx[:, :6], **filter_)
        second = ours(x=x[..., 6:], seq_idx=seq_idx[:, 6:], initial_states=first["final_states"], **filter_)
        return second | {"out": torch.cat([first["out"], second["out"]], 2)}

    assert_equals_conv1d(tensors, call=in_pieces)


def test_one_buffer_is_both_states_in_step_after_step(backend):
    tensors = draw(backend, "channel_last", (2, 8, 2))
    buffer = torch.randn(2, 8, 3, device=backend.device)
    for _ in range(2):
        before = buffer.clone()
        results = differentiate(
            functools.partial(ours, initial_states=buffer, final_states_out=buffer), tensors
        )
        assert_same_bits(results, differentiate(functools.partial(ours, initial_states=before), tensors))
        assert torch.equal(buffer, results["final_states"])
        assert not buffer.requires_grad


@pytest.mark.usefixtures("fresh_compiler")
def test_the_buffer_is_written_under_compilation(cpu_backend):
    tensors, buffer = draw(cpu_backend, "channel_last"), torch.zeros(2, 8, 3)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_equals_conv1d(tensors, call=functools.partial(compiled, final_states_out=buffer))
    assert torch.equal(buffer, tensors["x"][..., -3:])
    assert not buffer.requires_grad


def test_the_buffer_is_used_only_if_states_are_asked_for(backend):
    tensors, buffer = draw(backend, "channel_last"), torch.zeros(2, 8, 3, device=backend.device)
    causal_conv1d_fn(**tensors, final_states_out=buffer)
    assert not buffer.any()
    assert ours(**tensors, final_states_out=buffer)["final_states"] is buffer
    assert torch.equal(buffer, tensors["x"][..., -3:])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"activation": "gelu"},
            NotImplementedError,
            "activation is 'gelu'; expected None, 'silu' or 'swish'",
        ),
        ({"weight": torch.zeros(8, 0)}, ValueError, r"weight has shape \(8, 0\); expected \(8, width\)"),
        (
            {"weight": torch.zeros(8, 1, 4)},
            ValueError,
            r"weight has shape \(8, 1, 4\); expected \(8, width\)",
        ),
        ({"final_states_out": torch.zeros(2, 8, 4)}, ValueError, r"final_states_out .* expected \(2, 8, 3\)"),
    ],
    ids=["activation", "no_taps", "weight_of_a_module", "buffer"],
)
def test_bad_arguments(changes, error, message, reference_backend):
    with pytest.raises(error, match=f"^{message}"):
        causal_conv1d_fn(**draw(reference_backend, "time_last") | changes, return_final_states=True)
