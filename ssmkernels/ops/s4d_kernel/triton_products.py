"""Products between tables of powers and tiles of chunks, on tensor cores.

An operand is a tuple of parts, a high one and a low one unless the first is exact. Two bfloat16 parts hold 16
bits and two tf32 parts 22, both with float32's range, so nothing needs scaling.

A tile of samples is (chunks, STEPS) and a tile of states (THREADS, chunks / 4). A table is always the left
operand and has 64 rows, which four warps multiply at once: real with imaginary parts, or high with low ones.
An inlet is a table that takes samples into the modes, and an outlet one that reads them out.
"""

import triton
import triton.language as tl

from ssmkernels.ops import triton_complex as cx
from ssmkernels.ops.s4d_kernel import triton_modes as modal
from ssmkernels.ops.s4d_kernel.triton_modes import MODES, STEPS, THREADS


@triton.jit
def tile_offsets(CHUNKS: tl.constexpr, REVERSE: tl.constexpr):
    """Where each sample of a tile lies. A reversed tile starts from its last chunk.

    A product deals its columns to four threads in pairs. This order gives each of them consecutive chunks.
    """
    place = tl.arange(0, CHUNKS)
    chunk = place // 2 % 4 * (CHUNKS // 4) + place // 8 * 2 + place % 2
    return (CHUNKS - 1 - chunk if REVERSE else chunk)[:, None] * STEPS + tl.arange(0, STEPS)[None, :]


@triton.jit
def _to_threads(x):
    """From (MODES, chunks) in a tile's order to a row for each thread, which moves nothing."""
    return x.reshape(MODES, x.shape[1] // 8, 4, 2).permute(0, 2, 1, 3).reshape(THREADS, x.shape[1] // 4)


@triton.jit
def _from_threads(x):
    return x.reshape(MODES, 4, x.shape[1] // 2, 2).permute(0, 2, 1, 3).reshape(MODES, 4 * x.shape[1])


@triton.jit
def _round_off(x, BITS: tl.constexpr):
    """In integers, because a conversion of one number waits for the unit that makes exponentials."""
    return (x.to(tl.uint32, bitcast=True) + (1 << BITS - 1)) >> BITS


@triton.jit
def split(x, TF32: tl.constexpr):
    if TF32:
        x = x.to(tl.float32)
        high = (_round_off(x, 13) << 13).to(tl.float32, bitcast=True)
        return high, x - high
    elif x.dtype == tl.bfloat16:
        return (x,)
    else:
        x = x.to(tl.float32)
        high = _round_off(x, 16)
        low = x - (high << 16).to(tl.float32, bitcast=True)
        return high.to(tl.uint16).to(tl.bfloat16, bitcast=True), low.to(tl.bfloat16)


@triton.jit
def transpose(parts):
    transposed = ()
    for part in tl.static_range(len(parts)):
        transposed += (tl.trans(parts[part]),)
    return transposed


@triton.jit
def stack(upper, lower):
    """Two matrices of 32 rows as one, alternating by eights: a thread holds rows r and r + 8 of a product."""
    columns: tl.constexpr = upper.shape[1]
    return tl.join(upper, lower).reshape(4, 8, columns, 2).permute(0, 3, 1, 2).reshape(64, columns)


@triton.jit
def unstack(both):
    columns: tl.constexpr = both.shape[1]
    return tl.split(both.reshape(4, 2, 8, columns).permute(0, 2, 3, 1).reshape(32, columns, 2))


@triton.jit
def multiply(left, right, sums):
    """sums + left · right, the smallest terms first. The product of two low parts is left out."""
    if len(left) == 2:
        sums = tl.dot(left[1], right[0], sums, input_precision="tf32")
    if len(right) == 2:
        sums = tl.dot(left[0], right[1], sums, input_precision="tf32")
    return tl.dot(left[0], right[0], sums, input_precision="tf32")


@triton.jit
def stack_parts(parts):
    """A real matrix of 32 rows as a left operand. `add_halves` finishes a product with it."""
    return (stack(parts[0], parts[1] if len(parts) == 2 else tl.zeros_like(parts[0])),)


@triton.jit
def add_halves(product):
    high, low = unstack(product)
    return high + low


@triton.jit
def as_inlet(table, TF32: tl.constexpr):
    return split(stack(table[0].reshape(MODES, STEPS), table[1].reshape(MODES, STEPS)), TF32)


@triton.jit
def into_modes(inlet, samples):
    """Σ table[mode, t] · samples[chunk, t] over t."""
    sums = tl.zeros((64, samples[0].shape[0]), tl.float32)
    real, imaginary = unstack(multiply(inlet, transpose(samples), sums))
    return _to_threads(real), _to_threads(imaginary)


@triton.jit
def as_outlet(table, TF32: tl.constexpr):
    return stack_parts(transpose(as_inlet(cx.conj(table), TF32)))


@triton.jit
def out_of_modes(outlet, states, sums, TF32: tl.constexpr):
    """Re Σ table[mode, t] · states[mode, chunk] over the modes, added to the unfinished product `sums`."""
    parts = split(stack(_from_threads(states[0]), _from_threads(states[1])), TF32)
    return tl.trans(add_halves(multiply(outlet, parts, sums)))


@triton.jit
def _halves(x):
    return tl.split(x.reshape(THREADS, 2, x.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def with_weighted(samples, lags, TF32: tl.constexpr):
    """One operand of twice the chunks: the samples, and below them lags[t] · samples[chunk, t]."""
    CHUNKS: tl.constexpr = samples.shape[0]
    # Triton lays shared memory out along the axis that was joined last, and only time gives wide stores.
    even, odd = tl.split(samples.to(tl.float32).reshape(CHUNKS, STEPS // 2, 2))
    even_lags, odd_lags = tl.split(lags.reshape(1, STEPS // 2, 2))
    both = tl.join(tl.join(even, even * even_lags), tl.join(odd, odd * odd_lags))
    return split(both.permute(2, 0, 1, 3).reshape(2 * CHUNKS, STEPS), TF32)


@triton.jit
def unweighted(part):
    return tl.split(part.reshape(2, part.shape[0] // 2, STEPS).permute(1, 2, 0))[0]


@triton.jit
def moments(inlet, both):
    """`into_modes` for each half of `with_weighted`, in one product."""
    real, imaginary = into_modes(inlet, both)
    real, imaginary = _halves(real), _halves(imaginary)
    return (real[0], imaginary[0]), (real[1], imaginary[1])


@triton.jit
def add_moments(sums, chunk_moments, weights, lags):
    """Add whole-sequence moments to `sums`, for chunks that start at `lags` with `weights` ∝ a^lags."""
    zeroth, first = chunk_moments
    first = cx.add(first, cx.scale(zeroth, lags.to(tl.float32)))
    return (
        cx.add(sums[0], modal.total(cx.mul(weights, zeroth))),
        cx.add(sums[1], modal.total(cx.mul(weights, first))),
    )
