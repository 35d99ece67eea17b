"""The gradients of S4D's parameters and gate, in one pass forward in time.

Carrying the state's derivative by ζ = Δ·A beside the state makes checkpoints needless. With dy the gradient
before the gate, z[t] = Σ a^lag · u[t - lag], z'[t] = Σ lag · a^lag · u[t - lag] and e[t] = x₀ · a^(t+1):

    by C = b · Σ dy·z + Σ dy·e      by b = C · Σ dy·z      by ζ = C · (b · Σ dy·z' + Σ (t+1) · dy·e)

Lags that cross a chunk's start go through the states. Shorter ones are the diagonals of Σ dy ⊗ u over the
chunks. A gradient of the last state adds the same terms for the last step, with its conjugate for C · dy.
"""

import triton
import triton.language as tl

from ssmkernels.ops import triton_complex as cx
from ssmkernels.ops.s4d_conv import triton_chunks as chunks
from ssmkernels.ops.s4d_conv import triton_tiles as tiles
from ssmkernels.ops.s4d_kernel import triton_modes as modal
from ssmkernels.ops.s4d_kernel import triton_products as products
from ssmkernels.ops.s4d_kernel.triton_modes import MODES, STEPS
from ssmkernels.ops.triton_activations import silu

_STRIDES = tuple(f"{name}_{axis}" for name in ("u", "gate", "d_out", "d_gate") for axis in ("row", "channel"))


@triton.jit
def _sum_diagonals(outer):
    """Σ outer[s + lag, s] over s, for each lag."""
    time = tl.arange(0, STEPS)[:, None] + tl.arange(0, STEPS)[None, :]
    return tl.sum(tl.where(time < STEPS, tl.gather(outer, time % STEPS, 0), 0.0), 1)


@triton.jit
def _last_step(before_tail, tail, first, length, exponent, decay):
    """Each thread's part of z, z' and (t+1)·e at the last step."""
    lag = (length - 1) % STEPS
    weight = modal.power(exponent, lag)
    state, slope = chunks.tail_moments(exponent, decay, tail)
    return (
        cx.mul_add(weight, before_tail[0], state),
        cx.mul_add(weight, cx.add(before_tail[1], cx.scale(before_tail[0], lag)), slope),
        cx.scale(cx.mul(first, modal.power(exponent, length)), 0.25 * length),
    )


@triton.jit(do_not_specialize=(*tiles.SIZES, *_STRIDES, "d_step_span", "d_step_block"))
def s4d_gradients(
    u, gate, d_out, d_gate, A, C, step, skip, initial_state, d_last_state, summaries, partial,
    d_A, d_C, d_step, d_skip,
    batch: tl.int32, channels: tl.int32, vectors: tl.int64, modes: tl.int32, first_mode: tl.int32,
    group_rows: tl.int32, spans: tl.int32, span_tiles: tl.int32, step_row: tl.int64,
    u_row: tl.int64, u_channel: tl.int64, gate_row: tl.int64, gate_channel: tl.int64,
    d_out_row: tl.int64, d_out_channel: tl.int64, d_gate_row: tl.int64, d_gate_channel: tl.int64,
    d_step_span: tl.int64, d_step_block: tl.int64,
    FORM: tl.constexpr,
):  # fmt: skip
    """Writes the gate's gradient, and this program's share of the others."""
    channel, span, first_row, end_row = tiles.locate(batch, channels, group_rows, spans)
    u_strides, gate_strides, d_out_strides = (
        (u_row, u_channel),
        (gate_row, gate_channel),
        (d_out_row, d_out_channel),
    )
    first_tile, span_steps = span * span_tiles, span_tiles.to(tl.int64) * (FORM.chunks * STEPS)
    length = vectors * FORM.vector
    tile = tiles.find_tile(first_row, end_row, first_tile, vectors, False, FORM)
    next_samples = tiles.fetch(u, u_strides, channel, tile, FORM)
    next_gates = tiles.fetch(gate, gate_strides, channel, tile, FORM)
    next_incoming = tiles.fetch(d_out, d_out_strides, channel, tile, FORM)

    index, live = modal.locate_block(channel, first_mode, modes)
    delta = tl.load(step + first_row * step_row + channel)
    A_block, C_block = cx.load_unaligned(A, index, live), cx.load_unaligned(C, index, live)
    exponent, decay, gain = modal.hold(A_block, delta)
    weight = cx.mul(C_block, gain)
    inlet = chunks.make_inlet(exponent, decay, modal.filled(1.0), False, FORM.tf32)
    table = modal.tabulate(exponent, decay, modal.filled(1.0), False)
    powers = products.as_inlet(table, FORM.tf32)
    decays = chunks.make_decays(exponent, FORM)
    if gate is not None:
        skip_weight = 0.0 if skip is None else tl.load(skip + channel, first_mode == 0, other=0.0)
        toeplitz = chunks.make_toeplitz(table, weight, skip_weight, False, FORM.tf32)
        outlet = products.as_outlet(table, FORM.tf32)

    outer = tl.zeros((STEPS, STEPS), tl.float32)
    by_state, by_slope = modal.filled(0.0), modal.filled(0.0)  # Σ dy·z and Σ dy·z'
    by_first = modal.filled(0.0), modal.filled(0.0)  # Σ dy·e and Σ (t+1)·dy·e
    by_gain, by_exponent = modal.filled(0.0), modal.filled(0.0)  # through the last state
    for member in range(group_rows):
        row = first_row + member
        sequence = row.to(tl.int64) * channels + channel
        state_index, _ = modal.locate_block(sequence, first_mode, modes)
        carried = tiles.enter_span(summaries, sequence, span, spans, span_steps, exponent, True)
        first = modal.filled(0.0)
        if initial_state is not None:
            first = cx.load_unaligned(initial_state, state_index, live & (row < end_row))

        before_tail = modal.filled(0.0), modal.filled(0.0)
        for position in range(span_tiles):
            samples, gates, incoming, at = next_samples, next_gates, next_incoming, first_tile + position
            tile = tiles.find_next_tile(row, end_row, at, first_tile, span_tiles, vectors, False, FORM)
            next_samples = tiles.fetch(u, u_strides, channel, tile, FORM)
            next_gates = tiles.fetch(gate, gate_strides, channel, tile, FORM)
            next_incoming = tiles.fetch(d_out, d_out_strides, channel, tile, FORM)

            d_y = incoming
            if gate is not None:
                opening, opening_slope = silu(gates.to(tl.float32))
                d_y = incoming.to(tl.float32) * opening
            parts, d_y_parts = products.split(samples, FORM.tf32), products.split(d_y, FORM.tf32)
            # Tensor cores round their sums towards zero, so no sum stays in them beyond a tile.
            left = products.stack_parts(products.transpose(d_y_parts))
            outer += products.add_halves(products.multiply(left, parts, tl.zeros((64, STEPS), tl.float32)))

            states, slopes, carried = chunks.chain_with_slopes(
                inlet, samples, parts, carried, decays, FORM.tf32
            )
            starts = tiles.chunk_starts(at, FORM)
            # Past the end a growing mode may overflow, and ∞ · 0 would spoil the sums.
            inside = starts < length
            states, slopes = cx.where(inside, states, (0.0, 0.0)), cx.where(inside, slopes, (0.0, 0.0))
            moments = products.moments(powers, d_y, d_y_parts, FORM.tf32)
            by_state = cx.add(by_state, modal.total(cx.mul(states, moments[0])))
            by_slope = cx.add(
                by_slope, modal.total(cx.mul_add(slopes, moments[0], cx.mul(states, moments[1])))
            )
            if d_last_state is not None:
                is_tail = starts == (length - 1) // STEPS * STEPS
                before_tail = (
                    cx.add(before_tail[0], chunks.pick(states, is_tail)),
                    cx.add(before_tail[1], chunks.pick(slopes, is_tail)),
                )
            states = cx.mul(states, weight)
            if initial_state is not None:
                lags = tl.where(inside, starts, 0) + 1
                remains = cx.mul(first, modal.power(exponent, lags))
                by_first = products.add_moments(by_first, moments, remains, lags)
                states = cx.mul_add(remains, C_block, states)

            if gate is not None:
                y = chunks.read_out(toeplitz, outlet, parts, states, FORM.tf32)
                tile = tiles.find_tile(row, end_row, at, vectors, False, FORM)
                y, whole = tiles.add_other_blocks(
                    y, partial, (channels, vectors, modes, first_mode), channel, tile, FORM
                )
                pointers = tiles.point(d_gate, (d_gate_row, d_gate_channel), channel, tile, FORM)
                tl.store(pointers, y * (incoming.to(tl.float32) * opening_slope), whole)

        if d_last_state is not None:
            ends = (row < end_row) & (span == spans - 1)
            d_last = cx.conj(cx.load_unaligned(d_last_state, state_index, live & ends))
            tail = tiles.fetch_tail(u, u_strides, channel, row, length, ends, False, FORM)
            state, slope, remainder = _last_step(before_tail, tail, first, length, exponent, decay)
            by_gain = cx.mul_add(d_last, state, by_gain)
            by_exponent = cx.mul_add(d_last, cx.mul_add(gain, slope, remainder), by_exponent)

    correlation = _sum_diagonals(outer)
    near_state, near_slope = chunks.tail_moments(exponent, decay, correlation)
    by_state, by_slope = cx.add(by_state, near_state), cx.add(by_slope, near_slope)
    program = tl.program_id(0)
    d_delta = modal.store_gradients(
        d_A, d_C, modal.locate_block(program, first_mode, modes)[0], live, A_block, delta, decay, gain,
        cx.mul_add(gain, by_state, by_first[0]),
        cx.mul_add(C_block, by_state, by_gain),
        cx.mul_add(C_block, cx.mul_add(gain, by_slope, by_first[1]), by_exponent),
    )  # fmt: skip
    group = program // channels // spans
    tl.store(
        d_step + first_mode // MODES * d_step_block + span * d_step_span + group * channels + channel, d_delta
    )
    if d_skip is not None:
        tl.store(d_skip + program, tl.sum(tl.where(tl.arange(0, STEPS) == 0, correlation, 0.0)))
