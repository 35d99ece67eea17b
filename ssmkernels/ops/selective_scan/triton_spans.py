"""The two passes that let several programs share one long sequence."""

import triton
import triton.language as tl

from ssmkernels.ops.selective_scan import triton_math as math
from ssmkernels.ops.selective_scan import triton_slabs as slabs
from ssmkernels.ops.selective_scan import triton_tiles as tiles
from ssmkernels.ops.selective_scan.triton_math import STEPS
from ssmkernels.ops.selective_scan.triton_place import following, kernel, locate, when
from ssmkernels.ops.triton_activations import silu

CHAIN_NUMBERS = 128
_NUMBERS = tl.constexpr(CHAIN_NUMBERS)


@kernel
def selective_summarise(
    u, delta, z, A, B, delta_bias, seq_idx, carries, span_decays,
    length: tl.int64, spans: tl.int32, span_chunks: tl.int32,
    u_batch: tl.int64, u_channel: tl.int64, u_time: tl.int64,
    delta_batch: tl.int64, delta_channel: tl.int64, delta_time: tl.int64,
    z_batch: tl.int64, z_channel: tl.int64, z_time: tl.int64,
    B_batch: tl.int64, B_group: tl.int64, B_state: tl.int64, B_time: tl.int64, B_part: tl.int64,
    FORM: tl.constexpr,
):  # fmt: skip
    """Reduce each span to one map h → P·h + v, and leave v in `carries` and P in `span_decays`.

    With `FORM.adjoint`, `u` is the output's gradient, `B` is C, and the map takes the backward pass's carry
    across the span: v = Σ (a[0]···a[t]·C[t])*·dy[t]. Threads own what they do in `selective_forward`.
    """
    place = locate(length, spans, span_chunks, FORM)
    tokens = (
        tiles.token_view(u, u_batch, u_channel, u_time, place),
        tiles.token_view(delta, delta_batch, delta_channel, delta_time, place),
        tiles.token_view(z, z_batch, z_channel, z_time, place),
    )
    B = tiles.coefficient_view(B, B_batch, B_group, B_state, B_time, B_part, place.group, place)
    bias = tiles.load_channels(delta_bias, place, FORM)

    # The map of the span that ends the walk is never needed.
    chunk = tl.where(place.span == (0 if FORM.adjoint else spans - 1), place.end, place.first)
    next_tokens = tiles.arrive(tiles.fetch_chunk(tokens, seq_idx, chunk, place, FORM))
    next_block = tiles.arrive(_fetch_block(A, B, chunk, tl.cast(0, tl.int32), place, FORM))
    while chunk < place.end:
        weight = tiles.orient(next_tokens[0][0], FORM.time_last.u)
        sizes = tiles.step_sizes(next_tokens[1], bias, when(chunk, place, FORM), FORM)
        weight *= FORM.parts if FORM.adjoint else sizes[0]
        if FORM.gated:
            weight *= silu(tiles.orient(next_tokens[2][0], FORM.time_last.z))[0]
        fetched_tokens = tiles.fetch_chunk(tokens, seq_idx, chunk + 1, place, FORM)
        weights, begun = weight[:, None, :], chunk > place.first

        block = 0
        while block < FORM.blocks:
            v = slabs.load_block(carries, place.own, block, begun, place, False, FORM)
            earlier = slabs.load_block(span_decays, place.own, block, begun, place, False, FORM)
            a = math.decays(sizes[2], tiles.rates(next_block[0]), seq_idx is not None)
            terms = math.scale(tiles.coefficients(next_block[1], FORM.B_varies, FORM.time_last.B), weights)
            ahead = following(chunk, block, 1, FORM)
            fetched_block = _fetch_block(A, B, ahead[0], ahead[1], place, FORM)

            earlier = math.where(begun, earlier, (1.0, 0.0))
            if FORM.adjoint:
                products, terms = math.compose(math.conj(a), terms)[0], math.conj(terms)
                decay = math.at_step(products, STEPS - 1)
                v = math.mul_add(earlier, math.sum_steps(math.mul(products, terms)), v)
            else:
                products, h = math.compose(a, terms)
                decay = math.at_step(products, STEPS - 1)
                v = math.mul_add(decay, v, math.at_step(h, STEPS - 1))
            slabs.store_block(carries, place.own, block, v, True, place, False, FORM)
            slabs.store_block(
                span_decays, place.own, block, math.mul(earlier, decay), True, place, False, FORM
            )
            next_block = tiles.arrive(fetched_block)
            block += 1
        tl.debug_barrier()  # Nothing promises that a map is read by the thread that wrote it.
        next_tokens = tiles.arrive(fetched_tokens)
        chunk += 1


@triton.jit
def _fetch_block(A, B, chunk, block, place, FORM: tl.constexpr):
    time = when(chunk, place, FORM)
    return (
        slabs.load_block(A, 0, block, True, place, not FORM.adjoint, FORM),
        tiles.fetch_coefficients(B, block, time, place, FORM.B_varies, FORM.time_last.B, FORM),
    )


@kernel
def selective_chain_spans(carries, span_decays, initial, spans: tl.int32, FORM: tl.constexpr):
    """Replace each span's v by the state that enters the span. A thread owns one state of one channel."""
    GROUP: tl.constexpr = FORM.state * FORM.width
    SLAB: tl.constexpr = FORM.groups * GROUP
    PROGRAMS: tl.constexpr = (SLAB + _NUMBERS - 1) // _NUMBERS
    program = tl.program_id(0).to(tl.int64)
    batch, index = program // PROGRAMS, program % PROGRAMS * _NUMBERS + tl.arange(0, _NUMBERS)
    live = index < SLAB
    if initial is None:
        state = slabs.load_number(carries + index, index < 0, 1, FORM)
    else:
        callers = index // GROUP * GROUP + index % FORM.width * FORM.state + index % GROUP // FORM.width
        state = slabs.load_number(initial + (batch * SLAB + callers) * FORM.parts, live, 1, FORM)
    for position in range(spans):
        span = spans - 1 - position if FORM.adjoint else position
        at = ((batch * spans + span) * SLAB + index) * FORM.parts
        needed = live & (position < spans - 1)
        decay, v = (
            slabs.load_number(span_decays + at, needed, 1, FORM),
            slabs.load_number(carries + at, needed, 1, FORM),
        )
        slabs.store_number(carries + at, state, live, 1)
        state = math.mul_add(decay, state, v)
