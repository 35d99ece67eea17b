"""S4D's modes in Triton: their powers, and the gradients that follow from sums over those powers.

With ζ = Δ·A, a mode decays by a = exp(ζ) at each step and takes its input with the gain b = (a - 1) / A.
A mode's `exponent` is ζ in a form that can be multiplied by any number of steps.

Four threads share each mode of a block, as they share a row of a tensor core's product. Every tensor here has
a row for each thread, and a mode's own numbers are a column that repeats them four times. Triton would load
and discretise a shorter column again for each layout that it is used in.
"""

import triton
import triton.language as tl

from ssmkernels.ops import triton_complex as cx
from ssmkernels.ops.s5_scan.triton_math import discretize, make_mode, slopes

# The modes in a block and the steps in a chunk, which are the sides of every table.
MODES = tl.constexpr(32)
STEPS = tl.constexpr(32)
THREADS = tl.constexpr(128)


@triton.jit
def own_mode():
    return tl.arange(0, THREADS)[:, None] // 4


@triton.jit
def own_quarter():
    return tl.arange(0, THREADS)[:, None] % 4


@triton.jit
def own_places(COUNT: tl.constexpr):
    """Each thread's quarter of range(COUNT)."""
    return own_quarter() * (COUNT // 4) + tl.arange(0, COUNT // 4)[None, :]


@triton.jit
def locate_block(sequence, first_mode, modes):
    """Where a block lies in an array with `modes` numbers for each sequence, and which of its modes exist."""
    mode = first_mode + own_mode()
    return sequence.to(tl.int64) * modes + mode, mode < modes


@triton.jit
def hold(A, delta):
    """The exponent, the decay and the gain."""
    A, inverse, _ = make_mode(A, delta)
    # The product of two float32 numbers is exact in float64, so whole turns come off it without loss.
    turns = delta.to(tl.float64) * A[1].to(tl.float64) * tl.full((), 0.15915494309189535, tl.float64)
    turns -= tl.floor(turns + 0.5)
    angle = turns.to(tl.float32) * 6.28318531
    growth = delta * A[0]
    growth = tl.where(growth < -200.0, -200.0, growth)  # Or a power of 0 could be -∞ · 0.
    decay, gain = discretize(((growth, angle), inverse, delta), 1.0, False)
    # In fixed point, multiples of the phase wrap exactly. Integers have no NaN, so the modulus gets it.
    phase = (turns * 2.0**62).to(tl.int64) << 2
    return (growth * 1.44269504 + angle * 0.0, phase), decay, gain


@triton.jit
def power(exponent, steps):
    """a^steps."""
    # 2^32 units of the phase's upper half make a turn, so each is π / 2^32 of the half angle.
    half_angle = ((exponent[1] * steps) >> 32).to(tl.int32).to(tl.float32) * 7.31459040e-10
    sin, cos = cx.sin_cos_up_to_sign(half_angle)
    modulus = tl.exp2(exponent[0] * steps)
    chord = 2.0 * modulus * sin
    return modulus - chord * sin, chord * cos


@triton.jit
def interleave(even, odd):
    shape: tl.constexpr = (THREADS, 2 * even[0].shape[1])
    return tl.join(even[0], odd[0]).reshape(shape), tl.join(even[1], odd[1]).reshape(shape)


@triton.jit
def tabulate(exponent, decay, factor, DESCENDING: tl.constexpr):
    """factor · a^t for each t of a chunk, of which a thread makes eight from one power."""
    quarter = own_quarter()
    table = cx.mul(factor, power(exponent, 8 * (3 - quarter if DESCENDING else quarter)))
    square = cx.mul(decay, decay)
    strides = cx.mul(square, square), square, decay
    for level in tl.static_range(3):
        later = cx.mul(table, strides[level])
        table = interleave(later, table) if DESCENDING else interleave(table, later)
    return table


@triton.jit
def total(a):
    """Each thread's own sum."""
    return tl.sum(a[0], 1, keep_dims=True), tl.sum(a[1], 1, keep_dims=True)


@triton.jit
def _add_pairs(x, AXIS: tl.constexpr):
    return tl.sum(x.reshape(MODES, 2, 2), AXIS, keep_dims=True).broadcast_to(MODES, 2, 2).reshape(THREADS, 1)


@triton.jit
def add_partner(a, DISTANCE: tl.constexpr):
    """A column plus its value in the thread of the same mode that is 1 or 2 away. This becomes a shuffle."""
    return _add_pairs(a[0], 3 - DISTANCE), _add_pairs(a[1], 3 - DISTANCE)


@triton.jit
def add_quarters(a):
    return add_partner(add_partner(a, 1), 2)


@triton.jit
def store(pointer, index, a, live):
    """Store a column that a mode's threads agree on."""
    cx.store(pointer, index, a, live & (own_quarter() == 0))


@triton.jit
def filled(value: tl.constexpr):
    """A column of one real number."""
    return tl.full((THREADS, 1), value, tl.float32), tl.zeros((THREADS, 1), tl.float32)


@triton.jit
def differentiate(A, delta, decay, gain, live, by_C, by_gain, by_exponent):
    """Each thread's part of the gradients of A and C, and the whole block's gradient of Δ.

    A loss changes by Re(by_C·δC + by_gain·δb + by_exponent·δζ), summed over the threads.
    """
    gain_by_step, gain_by_A = slopes(make_mode(A, delta), delta, decay, gain, False)
    by_A = cx.mul_add(by_gain, gain_by_A, cx.scale(by_exponent, delta))
    by_step = cx.mul_add(by_gain, gain_by_step, cx.mul(by_exponent, A))[0]
    return cx.conj(by_A), cx.conj(by_C), tl.sum(tl.sum(tl.where(live, by_step, 0.0), 1), 0)
