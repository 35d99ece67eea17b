"""The kernels that make S4D's filter and differentiate it.

A tap's power is that of its chunk's start times that of its place in the chunk, so a tile of taps is one
matrix product. A program owns one span of one filter.
"""

import triton
import triton.language as tl

from ssmkernels.ops import triton_complex as cx
from ssmkernels.ops.s4d_kernel import triton_modes as modal
from ssmkernels.ops.s4d_kernel import triton_products as products
from ssmkernels.ops.s4d_kernel.triton_modes import MODES, STEPS

# Left unspecialised, so that no size brings a new compilation.
_SIZES = ("channels", "modes", "length", "spans", "span_steps")


@triton.jit
def _load_block(A, C, channel, first_mode, modes):
    index, live = modal.locate_block(channel, first_mode, modes)
    return cx.load_unaligned(A, index, live), cx.load_unaligned(C, index, live)


@triton.jit(do_not_specialize=_SIZES)
def s4d_filter(
    step, A, C, out,
    channels: tl.int32, modes: tl.int32, length: tl.int64, spans: tl.int32, span_steps: tl.int64,
    CHUNKS: tl.constexpr,
):  # fmt: skip
    """K[t] = Re Σ C·b·a^t."""
    row, span = tl.program_id(0) // spans, tl.program_id(0) % spans
    delta = tl.load(step + row)
    out += row.to(tl.int64) * length
    for first_mode in range(0, modes, MODES):
        A_block, C_block = _load_block(A, C, row % channels, first_mode, modes)
        exponent, decay, gain = modal.hold(A_block, delta)
        outlet = products.as_outlet(modal.tabulate(exponent, decay, cx.mul(C_block, gain), False), True)
        for offset in range(0, span_steps, CHUNKS * STEPS):
            start = span * span_steps + offset
            states = modal.power(exponent, start + modal.own_places(CHUNKS) * STEPS)
            taps = products.out_of_modes(outlet, states, tl.zeros((64, CHUNKS), tl.float32), True)
            time = start + products.tile_offsets(CHUNKS, False)
            taps += tl.load(out + time, (time < length) & (first_mode > 0), other=0.0)
            tl.store(out + time, taps, time < length)
        tl.debug_barrier()  # The next block adds to what this one stored.


@triton.jit(do_not_specialize=(*_SIZES, "rows", "filter_stride", "channel_stride", "time_stride"))
def s4d_filter_gradients(
    step, A, C, d_out, d_A, d_C, d_step,
    channels: tl.int32, modes: tl.int32, length: tl.int64, spans: tl.int32, span_steps: tl.int64,
    rows: tl.int32, filter_stride: tl.int64, channel_stride: tl.int64, time_stride: tl.int64,
    CHUNKS: tl.constexpr,
):  # fmt: skip
    """One block of modes' share of the gradients, from Σ a^t·dK[t] and Σ t·a^t·dK[t]."""
    program = tl.program_id(0)
    row, span, first_mode = program % rows, program // rows % spans, program // (rows * spans) * MODES
    delta = tl.load(step + row)
    d_out += (row // channels).to(tl.int64) * filter_stride + (row % channels).to(tl.int64) * channel_stride
    A_block, C_block = _load_block(A, C, row % channels, first_mode, modes)
    exponent, decay, gain = modal.hold(A_block, delta)
    powers = products.as_inlet(modal.tabulate(exponent, decay, modal.filled(1.0), False), True)

    sums = modal.filled(0.0), modal.filled(0.0)
    for offset in range(0, span_steps, CHUNKS * STEPS):
        start = span * span_steps + offset
        time = start + products.tile_offsets(CHUNKS, False)
        d_taps = tl.load(d_out + time.to(tl.int64) * time_stride, time < length, other=0.0)
        # Past the end a growing mode may overflow, and ∞ · 0 would spoil the sums.
        lags = tl.minimum(start + modal.own_places(CHUNKS) * STEPS, length)
        chunk_moments = products.moments(powers, products.with_weighted(d_taps, tl.arange(0, STEPS), True))
        sums = products.add_moments(sums, chunk_moments, modal.power(exponent, lags), lags)

    index, live = modal.locate_block(program % (rows * spans), first_mode, modes)
    by_C, by_gain = cx.mul(gain, sums[0]), cx.mul(C_block, sums[0])
    by_exponent = cx.mul(cx.mul(C_block, gain), sums[1])
    A_part, C_part, d_delta = modal.differentiate(
        A_block, delta, decay, gain, live, by_C, by_gain, by_exponent
    )
    modal.store(d_A, index, modal.add_quarters(A_part), live)
    modal.store(d_C, index, modal.add_quarters(C_part), live)
    tl.store(d_step + program, d_delta)
