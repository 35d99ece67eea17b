"""The backward kernel of the selective scan."""

import triton
import triton.language as tl

from ssmkernels.ops.selective_scan import triton_math as math
from ssmkernels.ops.selective_scan import triton_slabs as slabs
from ssmkernels.ops.selective_scan import triton_tiles as tiles
from ssmkernels.ops.selective_scan.triton_forward import fetch_block, open_block
from ssmkernels.ops.selective_scan.triton_math import LN_2, STEPS
from ssmkernels.ops.selective_scan.triton_place import following, kernel, locate, when
from ssmkernels.ops.triton_activations import silu


@kernel
def selective_backward(
    u, delta, z, A, B, C, D, delta_bias, seq_idx, initial_state, checkpoints, d_out, d_last_state, carries,
    d_u, d_delta, d_z, d_A, d_B, d_C, d_D, d_delta_bias, d_initial_state,
    length: tl.int64, spans: tl.int32, span_chunks: tl.int32,
    u_batch: tl.int64, u_channel: tl.int64, u_time: tl.int64,
    delta_batch: tl.int64, delta_channel: tl.int64, delta_time: tl.int64,
    z_batch: tl.int64, z_channel: tl.int64, z_time: tl.int64,
    d_out_batch: tl.int64, d_out_channel: tl.int64, d_out_time: tl.int64,
    B_batch: tl.int64, B_group: tl.int64, B_state: tl.int64, B_time: tl.int64, B_part: tl.int64,
    C_batch: tl.int64, C_group: tl.int64, C_state: tl.int64, C_time: tl.int64, C_part: tl.int64,
    d_u_batch: tl.int64, d_u_channel: tl.int64, d_u_time: tl.int64,
    d_delta_batch: tl.int64, d_delta_channel: tl.int64, d_delta_time: tl.int64,
    d_z_batch: tl.int64, d_z_channel: tl.int64, d_z_time: tl.int64,
    d_B_batch: tl.int64, d_B_tile: tl.int64, d_B_state: tl.int64, d_B_time: tl.int64, d_B_part: tl.int64,
    d_C_batch: tl.int64, d_C_tile: tl.int64, d_C_state: tl.int64, d_C_time: tl.int64, d_C_part: tl.int64,
    FORM: tl.constexpr,
):  # fmt: skip
    """g[t] = a[t+1]*·g[t+1] + dy[t]·C[t]*, and from g and h every gradient.

    A thread owns a chunk's steps of one state of one channel at a time. It recomputes h from the checkpoint
    and walks back with h and a in registers. What is summed over programs is left as partial sums: for each
    tile of channels if it varies in time, and else for each batch row and span.
    """
    place = locate(length, spans, span_chunks, FORM)
    tokens = (
        tiles.token_view(u, u_batch, u_channel, u_time, place),
        tiles.token_view(delta, delta_batch, delta_channel, delta_time, place),
        tiles.token_view(z, z_batch, z_channel, z_time, place),
    )
    d_out = tiles.token_view(d_out, d_out_batch, d_out_channel, d_out_time, place)
    d_u = tiles.token_view(d_u, d_u_batch, d_u_channel, d_u_time, place)
    d_delta = tiles.token_view(d_delta, d_delta_batch, d_delta_channel, d_delta_time, place)
    d_z = tiles.token_view(d_z, d_z_batch, d_z_channel, d_z_time, place)
    B = tiles.coefficient_view(B, B_batch, B_group, B_state, B_time, B_part, place.group, place)
    C = tiles.coefficient_view(C, C_batch, C_group, C_state, C_time, C_part, place.group, place)
    tile = place.group * FORM.tiles + place.tile
    d_B = tiles.coefficient_view(d_B, d_B_batch, d_B_tile, d_B_state, d_B_time, d_B_part, tile, place)
    d_C = tiles.coefficient_view(d_C, d_C_batch, d_C_tile, d_C_state, d_C_time, d_C_part, tile, place)
    bias = tiles.load_channels(delta_bias, place, FORM)
    carry = slabs.enter_span(d_last_state, carries, place, FORM)

    # Where few channels share B and C, the next block of them fills too many registers to wait long.
    EARLY: tl.constexpr = FORM.channels >= STEPS
    d_skip = tl.zeros((STEPS, tl.constexpr(FORM.channels)), tl.float32)
    d_bias = d_skip
    chunk, block = place.end - 1, tl.cast(0, tl.int32)
    next_tokens = tiles.arrive(_fetch_chunk(tokens, d_out, seq_idx, chunk, place, FORM))
    next_block = tiles.arrive(fetch_block(A, B, C, chunk, block, place, FORM))
    next_start = _fetch_start(initial_state, checkpoints, chunk, block, place, FORM)
    while chunk >= place.first:
        time = when(chunk, place, FORM)
        inputs = tiles.orient(next_tokens[0][0], FORM.time_last.u)
        d_y = tiles.orient(next_tokens[3][0], FORM.time_last.d_out)
        step, slope, marked = tiles.step_sizes(next_tokens[1], bias, time, FORM)
        if FORM.gated:
            gate, gate_slope = silu(tiles.orient(next_tokens[2][0], FORM.time_last.z))
            d_gate, d_y = d_y * gate_slope, d_y * gate
        drive, d_sum = (step * inputs)[:, None, :], (d_y * FORM.parts)[:, None, :]

        y = math.zero_sums(FORM.rows, FORM.channels)
        d_drive, d_step = y, y
        block = 0
        while block < FORM.blocks:
            ahead = following(chunk, block, -1, FORM)
            if EARLY:
                fetched_block = fetch_block(A, B, C, ahead[0], ahead[1], place, FORM)
            start = next_start
            next_start = _fetch_start(initial_state, checkpoints, ahead[0], ahead[1], place, FORM)
            carry = slabs.resume(carries, carry, block, place, FORM)
            d_rate = slabs.load_block(d_A, place.own, block, chunk < place.end - 1, place, False, FORM)
            rate, B_block, C_block = open_block(next_block, FORM)

            a = math.decays(marked, rate, seq_idx is not None)
            h = math.walk(a, math.scale(B_block, drive), start)
            y += math.mul(C_block, h)[0]
            g = math.walk_back(a, math.scale(math.conj(C_block), d_sum), carry)
            d_drive += math.mul(math.conj(B_block), g)[0]
            back = math.mul(math.conj(a), g)
            w = math.mul(math.conj(math.delay(h, math.for_all_steps(start))), back)
            d_step += math.mul(math.conj(rate), w)[0]
            d_rate = math.add(d_rate, math.sum_steps(math.scale(w, marked)))
            carry = math.at_step(back, 0)

            slabs.store_block(d_A, place.own, block, d_rate, True, place, False, FORM)
            slabs.suspend(carries, carry, block, place, FORM)
            if not EARLY:
                fetched_block = fetch_block(A, B, C, ahead[0], ahead[1], place, FORM)
            terms = math.scale(g, drive), math.scale(math.conj(h), d_sum)
            _store_coefficient_sums(d_B, d_C, terms[0], terms[1], chunk, block, time, place, FORM)
            next_block = tiles.arrive(fetched_block)
            block += 1
        tl.debug_barrier()  # Nothing promises that a carry or a sum is read by the thread that wrote it.

        # No earlier, since the blocks need every register.
        fetched_tokens = _fetch_chunk(tokens, d_out, seq_idx, chunk - 1, place, FORM)
        skip, bias = tiles.load_channels(D, place, FORM), tiles.load_channels(delta_bias, place, FORM)
        if FORM.gated:
            ungated = math.sum_rows(y) * FORM.parts
            if D is not None:
                ungated += skip * inputs
            tiles.store_tokens(d_z, d_gate * ungated, time, place, FORM.time_last.z, FORM)
        d_drives = math.sum_rows(d_drive)
        d_inputs = d_drives * step
        if D is not None:
            d_inputs += skip * d_y
            d_skip += d_y * inputs
        tiles.store_tokens(d_u, d_inputs, time, place, FORM.time_last.u, FORM)
        d_deltas = (d_drives * inputs + math.sum_rows(d_step) * LN_2) * slope
        tiles.store_tokens(d_delta, d_deltas, time, place, FORM.time_last.delta, FORM)
        d_bias += tiles.zero_past_end(d_deltas, time)
        next_tokens = tiles.arrive(fetched_tokens)
        chunk -= 1

    slabs.leave_span(d_initial_state, carries, carry, place.span == 0, place, FORM)
    _store_channel_sums(d_D, d_skip, place, FORM)
    _store_channel_sums(d_delta_bias, d_bias, place, FORM)


@triton.jit
def _fetch_chunk(tokens, d_out, seq_idx, chunk, place, FORM: tl.constexpr):
    fetched = tiles.fetch_chunk(tokens, seq_idx, chunk, place, FORM)
    d_y = tiles.fetch_tokens(d_out, when(chunk, place, FORM), place, FORM.time_last.d_out, FORM)
    return fetched[0], fetched[1], fetched[2], (d_y,)


@triton.jit
def _fetch_start(initial_state, checkpoints, chunk, block, place, FORM: tl.constexpr):
    """Start loading the state before a chunk."""
    slab = slabs.checkpoint_slab(chunk, place)
    pointers, mask = slabs.address(checkpoints, slab, block, place, False, FORM)
    if initial_state is None:
        return slabs.load_number(pointers, mask & (chunk > 0), 1, FORM)
    else:
        initial = slabs.address(initial_state, place.batch, block, place, True, FORM)[0]
        return slabs.load_number(tl.where(chunk > 0, pointers, initial), mask, 1, FORM)


@triton.jit
def _store_coefficient_sums(d_B, d_C, B_terms, C_terms, chunk, block, time, place, FORM: tl.constexpr):
    sums = ()
    for part in tl.static_range(len(B_terms)):
        sums += (math.sum_channels(C_terms[part], B_terms[part]),)
    if FORM.B_varies:
        tiles.store_coefficients(d_B, sums, 1, block, time, FORM.time_last.d_B, FORM)
    else:
        _add_to_slab(d_B[0], B_terms, chunk, block, place, FORM)
    if FORM.C_varies:
        tiles.store_coefficients(d_C, sums, 0, block, time, FORM.time_last.d_C, FORM)
    else:
        _add_to_slab(d_C[0], C_terms, chunk, block, place, FORM)


@triton.jit
def _add_to_slab(sums, terms, chunk, block, place, FORM: tl.constexpr):
    total = slabs.load_block(sums, place.own, block, chunk < place.end - 1, place, False, FORM)
    total = math.add(total, math.sum_steps(terms))
    slabs.store_block(sums, place.own, block, total, True, place, False, FORM)


@triton.jit
def _store_channel_sums(sums, terms, place, FORM: tl.constexpr):
    if sums is not None:
        lane = tl.arange(0, FORM.channels)
        first = place.own * (FORM.groups * FORM.width) + place.channel
        tl.store(sums + first + lane, tl.sum(terms, 0), lane < place.channels)
