"""S4D's chunked scan in either direction, and the pass that lets several programs share one long sequence."""

import triton
import triton.language as tl

from ssmkernels.ops import triton_complex as cx
from ssmkernels.ops.s4d_conv import triton_chunks as chunks
from ssmkernels.ops.s4d_conv import triton_tiles as tiles
from ssmkernels.ops.s4d_kernel import triton_modes as modal
from ssmkernels.ops.s4d_kernel import triton_products as products
from ssmkernels.ops.s4d_kernel.triton_modes import STEPS
from ssmkernels.ops.triton_activations import silu

_STRIDES = ("source_row", "source_channel", "gate_row", "gate_channel")


@triton.jit(do_not_specialize=(*tiles.SIZES, *_STRIDES, "target_row", "target_channel"))
def s4d_scan(
    source, gate, target, A, C, step, skip, first_state, last_state, summaries, partial,
    batch: tl.int32, channels: tl.int32, vectors: tl.int64, modes: tl.int32, first_mode: tl.int32,
    group_rows: tl.int32, spans: tl.int32, span_tiles: tl.int32, step_row: tl.int64,
    source_row: tl.int64, source_channel: tl.int64, gate_row: tl.int64, gate_channel: tl.int64,
    target_row: tl.int64, target_channel: tl.int64,
    REVERSE: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    """x[t] = a·x[t-1] + b·source[t] and target[t] = (Re Σ C·x[t] + skip·source[t]) · silu(gate[t]).

    Reversed, with b and C exchanged and the gate on the source, the same scan takes the gradients of the output
    and the last state to those of the input and the initial state. Its state is then a gradient's conjugate.
    Between two products a thread owns a quarter of one mode's chunks.
    """
    channel, span, first_row, end_row = tiles.locate(batch, channels, group_rows, spans)
    source_strides, gate_strides = (source_row, source_channel), (gate_row, gate_channel)
    first_tile, span_steps = span * span_tiles, span_tiles.to(tl.int64) * (FORM.chunks * STEPS)
    length = vectors * FORM.vector
    tile = tiles.find_tile(first_row, end_row, first_tile, vectors, REVERSE, FORM)
    next_samples = tiles.fetch(source, source_strides, channel, tile, FORM)
    next_gates = tiles.fetch(gate, gate_strides, channel, tile, FORM)

    index, live = modal.locate_block(channel, first_mode, modes)
    delta = tl.load(step + first_row * step_row + channel)
    exponent, decay, gain = modal.hold(cx.load_unaligned(A, index, live), delta)
    C_block = cx.load_unaligned(C, index, live)
    in_weight, out_weight = (C_block, gain) if REVERSE else (gain, C_block)
    skip_weight = 0.0 if skip is None else tl.load(skip + channel, first_mode == 0, other=0.0)
    inlet = chunks.make_inlet(exponent, decay, in_weight, REVERSE, FORM.tf32)
    table = modal.tabulate(exponent, decay, out_weight, REVERSE)
    toeplitz = chunks.make_toeplitz(table, in_weight, skip_weight, REVERSE, FORM.tf32)
    outlet = products.as_outlet(table, FORM.tf32)
    decays = chunks.make_decays(exponent, FORM)

    for member in range(group_rows):
        row = first_row + member
        sequence = row.to(tl.int64) * channels + channel
        state_index, _ = modal.locate_block(sequence, first_mode, modes)
        state = modal.filled(0.0)
        if summaries is not None:
            state = cx.mul(
                in_weight, tiles.enter_span(summaries, sequence, span, spans, span_steps, exponent, False)[0]
            )
        if first_state is not None:
            first = cx.load_unaligned(first_state, state_index, live & (row < end_row))
            first = cx.conj(first) if REVERSE else cx.mul(decay, first)
            state = cx.mul_add(first, modal.power(exponent, span * span_steps), state)

        before_tail = modal.filled(0.0)
        for position in range(span_tiles):
            samples, gates, at = next_samples, next_gates, first_tile + position
            tile = tiles.find_next_tile(row, end_row, at, first_tile, span_tiles, vectors, REVERSE, FORM)
            next_samples = tiles.fetch(source, source_strides, channel, tile, FORM)
            next_gates = tiles.fetch(gate, gate_strides, channel, tile, FORM)

            if REVERSE and gate is not None:
                samples = samples.to(tl.float32) * silu(gates.to(tl.float32))[0]
            parts = products.split(samples, FORM.tf32)
            states, state = chunks.chain(products.into_modes(inlet, parts), state, decays)
            y = chunks.read_out(toeplitz, outlet, parts, states, FORM.tf32)
            if last_state is not None:
                is_tail = tiles.chunk_starts(at, FORM) == (length - 1) // STEPS * STEPS
                before_tail = cx.add(before_tail, chunks.pick(states, is_tail))

            tile = tiles.find_tile(row, end_row, at, vectors, REVERSE, FORM)
            y, whole = tiles.add_other_blocks(
                y, partial, (channels, vectors, modes, first_mode), channel, tile, FORM
            )
            if not REVERSE and gate is not None:
                y *= silu(gates.to(tl.float32))[0]
            tl.store(tiles.point(target, (target_row, target_channel), channel, tile, FORM), y, whole)

        if last_state is not None:
            ends = (row < end_row) & (span == spans - 1)
            tail = tiles.fetch_tail(source, source_strides, channel, row, length, ends, REVERSE, FORM)
            if REVERSE and gate is not None:
                tail *= silu(tiles.fetch_tail(gate, gate_strides, channel, row, length, ends, REVERSE, FORM))[
                    0
                ]
            last = cx.mul(in_weight, chunks.tail_moments(exponent, decay, tail)[0])
            last = modal.add_quarters(
                cx.mul_add(before_tail, modal.power(exponent, (length - 1) % STEPS), last)
            )
            modal.store(
                last_state, state_index, cx.conj(cx.mul(decay, last)) if REVERSE else last, live & ends
            )


@triton.jit(do_not_specialize=(*tiles.SIZES, *_STRIDES))
def s4d_summarise(
    source, gate, A, step, summaries,
    batch: tl.int32, channels: tl.int32, vectors: tl.int64, modes: tl.int32, first_mode: tl.int32,
    group_rows: tl.int32, spans: tl.int32, span_tiles: tl.int32, step_row: tl.int64,
    source_row: tl.int64, source_channel: tl.int64, gate_row: tl.int64, gate_channel: tl.int64,
    REVERSE: tl.constexpr, SLOPE: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    """The state that each span of one row leaves, from rest and with a gain of 1, and if SLOPE its derivative."""
    channel, span, row, end_row = tiles.locate(batch, channels, 1, spans)
    index, live = modal.locate_block(channel, first_mode, modes)
    exponent, decay, _ = modal.hold(
        cx.load_unaligned(A, index, live), tl.load(step + row * step_row + channel)
    )
    inlet = chunks.make_inlet(exponent, decay, modal.filled(1.0), REVERSE, FORM.tf32)
    decays = chunks.make_decays(exponent, FORM)

    state, slope = modal.filled(0.0), modal.filled(0.0)
    for position in range(span_tiles):
        tile = tiles.find_tile(row, end_row, span * span_tiles + position, vectors, REVERSE, FORM)
        samples = tiles.fetch(source, (source_row, source_channel), channel, tile, FORM)
        if gate is not None:
            gates = tiles.fetch(gate, (gate_row, gate_channel), channel, tile, FORM)
            samples = samples.to(tl.float32) * silu(gates.to(tl.float32))[0]
        parts = products.split(samples, FORM.tf32)
        if SLOPE:
            state, slope = chunks.chain_with_slopes(inlet, samples, parts, (state, slope), decays, FORM.tf32)[
                2
            ]
        else:
            state = chunks.chain(products.into_modes(inlet, parts), state, decays)[1]

    index = tiles.summary_index(row.to(tl.int64) * channels + channel, span, spans)
    modal.store(summaries, index, state, True)
    modal.store(summaries, index + 1, slope, True)
