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
_MORE_STRIDES = ("target_row", "target_channel", "d_out_row", "d_out_channel")


@triton.jit(do_not_specialize=tiles.SIZES + _STRIDES + _MORE_STRIDES)
def s4d_scan(
    source, gate, target, d_out, A, C, step, skip, first_state, last_state, order, summaries, partial,
    batch: tl.int32, channels: tl.int32, vectors: tl.int64, modes: tl.int32, first_mode: tl.int32,
    group_rows: tl.int32, spans: tl.int32, span_tiles: tl.int32, step_row: tl.int64,
    source_row: tl.int64, source_channel: tl.int64, gate_row: tl.int64, gate_channel: tl.int64,
    target_row: tl.int64, target_channel: tl.int64, d_out_row: tl.int64, d_out_channel: tl.int64,
    REVERSE: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    """x[t] = a·x[t-1] + b·source[t] and target[t] = (Re Σ C·x[t] + skip·source[t]) · silu(gate[t]).

    With `d_out`, the last factor is d_out·silu'(gate), which gives the gate's gradient. Reversed, with b and
    C exchanged and the gate on the source, the scan takes the gradients of the output and the last state to
    those of the input and the initial state. Its state is then a gradient's conjugate.

    Between two products a thread owns a quarter of one mode's chunks.
    """
    channel, span, member, group_end = tiles.locate(batch, channels, group_rows, spans)
    source_strides, gate_strides = (source_row, source_channel), (gate_row, gate_channel)
    length, span_steps = vectors * FORM.vector, span_tiles.to(tl.int64) * (FORM.chunks * STEPS)
    index, live = modal.locate_block(channel, first_mode, modes)
    A_block, C_block = cx.load_unaligned(A, index, live), cx.load_unaligned(C, index, live)
    skip_weight = 0.0 if skip is None else tl.load(skip + channel, first_mode == 0, other=0.0)

    while tl.condition(member < group_end, disable_licm=True):
        delta, run_end = tiles.find_run(order, step + channel, step_row, member, group_end)
        exponent, decay, gain = modal.hold(A_block, delta)
        in_weight, out_weight = (C_block, gain) if REVERSE else (gain, C_block)
        inlet = chunks.make_inlet(exponent, decay, in_weight, REVERSE, FORM.tf32)
        table = modal.tabulate(exponent, decay, out_weight, REVERSE)
        toeplitz = chunks.make_toeplitz(table, in_weight, skip_weight, REVERSE, FORM.tf32)
        outlet = products.as_outlet(table, FORM.tf32)
        decays = chunks.make_decays(exponent, FORM)
        inherited = tiles.enter_span(
            summaries, member * channels + channel, span, spans, span_steps, exponent
        )[0]

        state, before_tail, position = modal.filled(0.0), modal.filled(0.0), tl.zeros_like(member)
        for _ in tl.range((run_end - member) * span_tiles, num_stages=FORM.stages):
            row, at = tiles.row_at(order, member), span * span_tiles + position
            tile = tiles.find_tile(row, at, vectors, REVERSE, FORM)
            samples = tiles.fetch(source, source_strides, channel, tile, FORM)
            if REVERSE and gate is not None:
                samples = (
                    samples.to(tl.float32) * tiles.fetch_gate(gate, gate_strides, channel, tile, FORM)[0]
                )
            state_index = modal.locate_block(row * channels + channel, first_mode, modes)[0]
            if position == 0:
                state = inherited if summaries is None else cx.mul(in_weight, inherited)
                before_tail = modal.filled(0.0)
                if first_state is not None:
                    first = cx.load_unaligned(first_state, state_index, live)
                    first = cx.conj(first) if REVERSE else cx.mul(decay, first)
                    state = cx.mul_add(first, modal.power(exponent, span * span_steps), state)

            parts = products.split(samples, FORM.tf32)
            states, state = chunks.chain(products.into_modes(inlet, parts), state, decays)
            y = chunks.read_out(toeplitz, outlet, parts, states, FORM.tf32)
            sizes = channels, vectors, modes, first_mode
            y, whole = tiles.add_other_blocks(y, partial, sizes, channel, tile, FORM)
            if d_out is not None:
                y *= tiles.fetch(d_out, (d_out_row, d_out_channel), channel, tile, FORM).to(tl.float32)
            if not REVERSE and gate is not None:
                opening, slope = tiles.fetch_gate(gate, gate_strides, channel, tile, FORM)
                y *= opening if d_out is None else slope
            tl.store(tiles.point(target, (target_row, target_channel), channel, tile, FORM), y, whole)

            if last_state is not None:
                in_tail = tiles.chunks_after(at, length, FORM) == 0
                before_tail = cx.add(before_tail, chunks.pick(states, in_tail))
                if position == span_tiles - 1:
                    tail = tiles.fetch_tail(source, source_strides, channel, row, length, REVERSE, FORM)
                    if REVERSE and gate is not None:
                        tail *= silu(tiles.fetch_tail(gate, gate_strides, channel, row, length, True, FORM))[
                            0
                        ]
                    last = cx.mul(in_weight, chunks.tail_moments(exponent, decay, tail)[0])
                    last = cx.mul_add(before_tail, modal.power(exponent, (length - 1) % STEPS), last)
                    last = modal.add_quarters(cx.conj(cx.mul(decay, last)) if REVERSE else last)
                    modal.store(last_state, state_index, last, live & (span == spans - 1))
            member, position = tiles.advance(member, position, span_tiles)
        member = run_end


@triton.jit(do_not_specialize=tiles.SIZES + _STRIDES)
def s4d_summarise(
    source, gate, A, step, summaries,
    batch: tl.int32, channels: tl.int32, vectors: tl.int64, modes: tl.int32, first_mode: tl.int32,
    group_rows: tl.int32, spans: tl.int32, span_tiles: tl.int32, step_row: tl.int64,
    source_row: tl.int64, source_channel: tl.int64, gate_row: tl.int64, gate_channel: tl.int64,
    REVERSE: tl.constexpr, SLOPE: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    """The state that one span of one row leaves, from rest and with gain 1, and if SLOPE its derivative."""
    channel, span, member, _ = tiles.locate(batch, channels, 1, spans)
    row = tiles.row_at(None, member)
    index, live = modal.locate_block(channel, first_mode, modes)
    delta = tl.load(step + row * step_row + channel)
    exponent, decay, _ = modal.hold(cx.load_unaligned(A, index, live), delta)
    inlet = chunks.make_inlet(exponent, decay, modal.filled(1.0), REVERSE, FORM.tf32)
    decays = chunks.make_decays(exponent, FORM)

    state, slope = modal.filled(0.0), modal.filled(0.0)
    for position in tl.range(span_tiles, num_stages=FORM.stages):
        tile = tiles.find_tile(row, span * span_tiles + position, vectors, REVERSE, FORM)
        samples = tiles.fetch(source, (source_row, source_channel), channel, tile, FORM)
        if gate is not None:
            opening = tiles.fetch_gate(gate, (gate_row, gate_channel), channel, tile, FORM)[0]
            samples = samples.to(tl.float32) * opening
        if SLOPE:
            state, slope = chunks.chain_with_slopes(inlet, samples, (state, slope), decays, FORM.tf32)[2]
        else:
            drives = products.into_modes(inlet, products.split(samples, FORM.tf32))
            state = chunks.chain(drives, state, decays)[1]

    index = tiles.summary_index(row * channels + channel, span, spans)
    modal.store(summaries, index, state, True)
    modal.store(summaries, index + 1, slope, True)
