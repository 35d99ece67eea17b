"""The gradients of S4D's parameters, in one pass forward in time.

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

_STRIDES = tuple(f"{name}_{axis}" for name in ("u", "gate", "d_out") for axis in ("row", "channel"))


@triton.jit
def _sum_diagonals(outer):
    """Σ outer[s + lag, s] over s, for each lag."""
    time = tl.arange(0, STEPS)[:, None] + tl.arange(0, STEPS)[None, :]
    return tl.sum(tl.where(time < STEPS, tl.gather(outer, time % STEPS, 0), 0.0), 1)


@triton.jit
def _outer_product(both, samples, TF32: tl.constexpr):
    """Σ dy[chunk, t] · samples[chunk, s] over a tile. Tensor cores round towards 0, so it starts afresh."""
    left = products.stack_parts(
        products.transpose((products.unweighted(both[0]), products.unweighted(both[1])))
    )
    product = products.multiply(left, products.split(samples, TF32), tl.zeros((64, STEPS), tl.float32))
    return products.add_halves(product)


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


@triton.jit
def _zeros():
    return modal.filled(0.0), modal.filled(0.0)


@triton.jit
def _add_both(a, b):
    return cx.add(a[0], b[0]), cx.add(a[1], b[1])


@triton.jit(do_not_specialize=(*tiles.SIZES, *_STRIDES, "step_sums"))
def s4d_gradients(
    u, gate, d_out, A, C, step, initial_state, d_last_state, order, summaries, d_A, d_C, d_step, d_skip,
    batch: tl.int32, channels: tl.int32, vectors: tl.int64, modes: tl.int32, first_mode: tl.int32,
    group_rows: tl.int32, spans: tl.int32, span_tiles: tl.int32, step_row: tl.int64,
    u_row: tl.int64, u_channel: tl.int64, gate_row: tl.int64, gate_channel: tl.int64,
    d_out_row: tl.int64, d_out_channel: tl.int64, step_sums: tl.int64,
    FORM: tl.constexpr,
):  # fmt: skip
    """Writes this program's shares of the gradients.

    Each span and block of modes has `step_sums` rows of `d_step`: one for each row if there is an `order`,
    and otherwise one for each group.
    """
    channel, span, member, group_end = tiles.locate(batch, channels, group_rows, spans)
    length, span_steps = vectors * FORM.vector, span_tiles.to(tl.int64) * (FORM.chunks * STEPS)
    index, live = modal.locate_block(channel, first_mode, modes)
    A_block, C_block = cx.load_unaligned(A, index, live), cx.load_unaligned(C, index, live)
    program = tl.program_id(0)
    d_step += (first_mode // MODES * spans + span) * step_sums * channels + channel

    A_part, C_part, skip_part = modal.filled(0.0), modal.filled(0.0), 0.0
    while tl.condition(member < group_end, disable_licm=True):
        delta, run_end = tiles.find_run(order, step + channel, step_row, member, group_end)
        exponent, decay, gain = modal.hold(A_block, delta)
        inlet = chunks.make_inlet(exponent, decay, modal.filled(1.0), False, FORM.tf32)
        powers = products.as_inlet(modal.tabulate(exponent, decay, modal.filled(1.0), False), FORM.tf32)
        decays = chunks.make_decays(exponent, FORM)
        inherited = tiles.enter_span(
            summaries, member * channels + channel, span, spans, span_steps, exponent
        )

        while tl.condition(member < run_end, disable_licm=True):
            sum_end = run_end if order is None else member + 1
            sum_index = tiles.row_at(order, member // group_rows if order is None else member)
            outer = tl.zeros((STEPS, STEPS), tl.float32)
            by_states, by_first, by_last = _zeros(), _zeros(), _zeros()
            carried, before_tail, first, position = (
                _zeros(),
                _zeros(),
                modal.filled(0.0),
                tl.zeros_like(member),
            )
            for _ in tl.range((sum_end - member) * span_tiles, num_stages=FORM.stages):
                row, at = tiles.row_at(order, member), span * span_tiles + position
                tile = tiles.find_tile(row, at, vectors, False, FORM)
                samples = tiles.fetch(u, (u_row, u_channel), channel, tile, FORM)
                d_y = tiles.fetch(d_out, (d_out_row, d_out_channel), channel, tile, FORM)
                if gate is not None:
                    d_y = (
                        d_y.to(tl.float32)
                        * tiles.fetch_gate(gate, (gate_row, gate_channel), channel, tile, FORM)[0]
                    )
                state_index = modal.locate_block(row * channels + channel, first_mode, modes)[0]
                if position == 0:
                    carried, before_tail = inherited, _zeros()
                    if initial_state is not None:
                        first = cx.load_unaligned(initial_state, state_index, live)

                both = products.with_weighted(d_y, tl.arange(0, STEPS), FORM.tf32)
                outer += _outer_product(both, samples, FORM.tf32)
                moments = products.moments(powers, both)
                states, slopes, carried = chunks.chain_with_slopes(inlet, samples, carried, decays, FORM.tf32)
                # Past the end a growing mode may overflow, and ∞ · 0 would spoil the sums.
                later_chunks = tiles.chunks_after(at, length, FORM)
                inside = later_chunks >= 0
                states, slopes = cx.where(inside, states, (0.0, 0.0)), cx.where(inside, slopes, (0.0, 0.0))
                by_slope = modal.total(cx.mul_add(slopes, moments[0], cx.mul(states, moments[1])))
                by_states = _add_both(by_states, (modal.total(cx.mul(states, moments[0])), by_slope))
                if initial_state is not None:
                    starts = (at.to(tl.int64) * FORM.chunks + modal.own_places(FORM.chunks)) * STEPS
                    lags = tl.where(inside, starts, 0) + 1
                    by_first = products.add_moments(
                        by_first, moments, cx.mul(first, modal.power(exponent, lags)), lags
                    )

                if d_last_state is not None:
                    in_tail = later_chunks == 0
                    before_tail = _add_both(
                        before_tail, (chunks.pick(states, in_tail), chunks.pick(slopes, in_tail))
                    )
                    if position == span_tiles - 1:
                        d_last = cx.conj(
                            cx.load_unaligned(d_last_state, state_index, live & (span == spans - 1))
                        )
                        tail = tiles.fetch_tail(u, (u_row, u_channel), channel, row, length, False, FORM)
                        state, slope, remainder = _last_step(
                            before_tail, tail, first, length, exponent, decay
                        )
                        slope = cx.mul_add(gain, slope, remainder)
                        by_last = cx.mul_add(d_last, state, by_last[0]), cx.mul_add(d_last, slope, by_last[1])

                member, position = tiles.advance(member, position, span_tiles)

            correlation = _sum_diagonals(outer)
            by_state, by_slope = _add_both(by_states, chunks.tail_moments(exponent, decay, correlation))
            more_A, more_C, d_delta = modal.differentiate(
                A_block, delta, decay, gain, live,
                cx.mul_add(gain, by_state, by_first[0]),
                cx.mul_add(C_block, by_state, by_last[0]),
                cx.mul_add(C_block, cx.mul_add(gain, by_slope, by_first[1]), by_last[1]),
            )  # fmt: skip
            A_part, C_part = cx.add(A_part, more_A), cx.add(C_part, more_C)
            skip_part += tl.sum(tl.where(tl.arange(0, STEPS) == 0, correlation, 0.0), 0)
            tl.store(d_step + sum_index * channels, d_delta)
            member = sum_end
        member = run_end

    index = modal.locate_block(program, first_mode, modes)[0]
    modal.store(d_A, index, modal.add_quarters(A_part), live)
    modal.store(d_C, index, modal.add_quarters(C_part), live)
    if d_skip is not None:
        tl.store(d_skip + program, skip_part)
