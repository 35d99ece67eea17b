"""The forward kernel of the selective scan."""

import triton
import triton.language as tl

from ssmkernels.ops.selective_scan import triton_math as math
from ssmkernels.ops.selective_scan import triton_slabs as slabs
from ssmkernels.ops.selective_scan import triton_tiles as tiles
from ssmkernels.ops.selective_scan.triton_math import STEPS
from ssmkernels.ops.selective_scan.triton_place import following, kernel, locate, when
from ssmkernels.ops.triton_activations import silu


@kernel
def selective_forward(
    u, delta, z, A, B, C, D, delta_bias, seq_idx, initial_state, carries, out, last_state, checkpoints,
    length: tl.int64, spans: tl.int32, span_chunks: tl.int32,
    u_batch: tl.int64, u_channel: tl.int64, u_time: tl.int64,
    delta_batch: tl.int64, delta_channel: tl.int64, delta_time: tl.int64,
    z_batch: tl.int64, z_channel: tl.int64, z_time: tl.int64,
    out_batch: tl.int64, out_channel: tl.int64, out_time: tl.int64,
    B_batch: tl.int64, B_group: tl.int64, B_state: tl.int64, B_time: tl.int64, B_part: tl.int64,
    C_batch: tl.int64, C_group: tl.int64, C_state: tl.int64, C_time: tl.int64, C_part: tl.int64,
    FORM: tl.constexpr,
):  # fmt: skip
    """h[t] = exp(Δ[t]·A)·h[t-1] + Δ[t]·u[t]·B[t], and out[t] = (Σ C[t]·h[t] + D·u[t])·silu(z[t]).

    A thread owns a chunk's steps of `FORM.depth` states of one channel at a time. The work for each token is
    shared among all threads. The next chunk and the next block are loaded meanwhile.
    """
    place = locate(length, spans, span_chunks, FORM)
    tokens = (
        tiles.token_view(u, u_batch, u_channel, u_time, place),
        tiles.token_view(delta, delta_batch, delta_channel, delta_time, place),
        tiles.token_view(z, z_batch, z_channel, z_time, place),
    )
    out = tiles.token_view(out, out_batch, out_channel, out_time, place)
    B = tiles.coefficient_view(B, B_batch, B_group, B_state, B_time, B_part, place.group, place)
    C = tiles.coefficient_view(C, C_batch, C_group, C_state, C_time, C_part, place.group, place)
    skip, bias = tiles.load_channels(D, place, FORM), tiles.load_channels(delta_bias, place, FORM)
    state = slabs.enter_span(initial_state, carries, place, FORM)

    chunk = place.first
    next_tokens = tiles.arrive(tiles.fetch_chunk(tokens, seq_idx, chunk, place, FORM))
    next_block = tiles.arrive(fetch_block(A, B, C, chunk, tl.cast(0, tl.int32), place, FORM))
    while chunk < place.end:
        time = when(chunk, place, FORM)
        inputs, gates = tiles.orient(next_tokens[0][0], FORM.time_last.u), next_tokens[2]
        sizes = tiles.step_sizes(next_tokens[1], bias, time, FORM)
        fetched_tokens = tiles.fetch_chunk(tokens, seq_idx, chunk + 1, place, FORM)
        drive = (sizes[0] * inputs)[:, None, :]
        slab, goes_on = slabs.checkpoint_slab(chunk + 1, place), chunk + 1 < tl.cdiv(length, STEPS)

        y = math.zero_sums(FORM.rows, FORM.channels)
        block = 0
        while block < FORM.blocks:
            state = slabs.resume(carries, state, block, place, FORM)
            rate, B_block, C_block = open_block(next_block, FORM)
            ahead = following(chunk, block, 1, FORM)
            fetched_block = fetch_block(A, B, C, ahead[0], ahead[1], place, FORM)
            h = math.walk(math.decays(sizes[2], rate, seq_idx is not None), math.scale(B_block, drive), state)
            y = math.add_over_depth(y, math.mul(C_block, h)[0])
            state = math.at_step(h, STEPS - 1)
            slabs.suspend(carries, state, block, place, FORM)
            if checkpoints is not None:
                slabs.store_block(checkpoints, slab, block, state, goes_on, place, False, FORM)
            next_block = tiles.arrive(fetched_block)
            block += 1
        tl.debug_barrier()  # Nothing promises that a carry is read by the thread that wrote it.

        result = math.sum_rows(y) * FORM.parts
        if D is not None:
            result += skip * inputs
        if FORM.gated:
            result *= silu(tiles.orient(gates[0], FORM.time_last.z))[0]
        tiles.store_tokens(out, result, time, place, FORM.time_last.z, FORM)
        next_tokens = tiles.arrive(fetched_tokens)
        chunk += 1
    slabs.leave_span(last_state, carries, state, place.span == spans - 1, place, FORM)


@triton.jit
def fetch_block(A, B, C, chunk, block, place, FORM: tl.constexpr):
    time = when(chunk, place, FORM)
    return (
        slabs.load_block(A, 0, block, True, place, not FORM.adjoint, FORM),
        tiles.fetch_coefficients(B, block, time, place, FORM.B_varies, FORM.time_last.B, FORM),
        tiles.fetch_coefficients(C, block, time, place, FORM.C_varies, FORM.time_last.C, FORM),
    )


@triton.jit
def open_block(fetched, FORM: tl.constexpr):
    return (
        tiles.rates(fetched[0]),
        tiles.coefficients(fetched[1], FORM.B_varies, FORM.time_last.B),
        tiles.coefficients(fetched[2], FORM.C_varies, FORM.time_last.C),
    )
