"""What S4D's scan does to one tile of chunks: the filter inside each chunk, and the state between them.

The state that enters a chunk has already decayed by one step, so its share of step t there is state · a^t.
"""

import triton
import triton.language as tl

from ssmkernels.ops import triton_complex as cx
from ssmkernels.ops.s4d_kernel import triton_modes as modal
from ssmkernels.ops.s4d_kernel import triton_products as products
from ssmkernels.ops.s4d_kernel.triton_modes import MODES, STEPS, THREADS


@triton.jit
def make_inlet(exponent, decay, weight, REVERSE: tl.constexpr, TF32: tl.constexpr):
    """From a chunk's samples to the state that enters the next."""
    return products.as_inlet(modal.tabulate(exponent, decay, cx.mul(weight, decay), not REVERSE), TF32)


@triton.jit
def make_toeplitz(table, weight, skip, REVERSE: tl.constexpr, TF32: tl.constexpr):
    """From a chunk's samples to its outputs. The taps are Re Σ weight · table, descending if REVERSE."""
    taps = tl.sum(cx.mul(table, weight)[0].reshape(MODES, STEPS), 0)
    entry = tl.arange(0, STEPS * STEPS)
    lag = entry % STEPS - entry // STEPS if REVERSE else entry // STEPS - entry % STEPS
    matrix = tl.gather(taps, (STEPS - 1 - lag if REVERSE else lag) & (STEPS - 1), 0)
    matrix = tl.where(lag < 0, 0.0, matrix + tl.where(lag == 0, skip, 0.0))
    return products.stack_parts(products.split(matrix.reshape(STEPS, STEPS), TF32))


@triton.jit
def read_out(toeplitz, outlet, samples, states, TF32: tl.constexpr):
    sums = tl.zeros((64, samples[0].shape[0]), tl.float32)
    sums = products.multiply(toeplitz, products.transpose(samples), sums)
    return products.out_of_modes(outlet, states, sums, TF32)


@triton.jit
def make_decays(exponent, FORM: tl.constexpr):
    """The decays over 1, 2, 4, ... chunks, up to a tile. Squares double errors, so two are made anew."""
    decays = ()
    for level in tl.static_range(FORM.levels + 1):
        if level == 0 or level == FORM.levels - 1:
            decays += (modal.power(exponent, STEPS << level),)
        else:
            decays += (cx.mul(decays[level - 1], decays[level - 1]),)
    return decays


@triton.jit
def _pairs(x):
    return tl.split(x.reshape(THREADS, x.shape[1] // 2, 2))


@triton.jit
def _pair_threads(drive, decay, DISTANCE: tl.constexpr):
    """Whether this is the earlier of two threads, that one's drive, and the drive of both together."""
    early = (modal.own_quarter() & DISTANCE) == 0
    return (
        early,
        modal.add_partner(cx.where(early, drive, (0.0, 0.0)), DISTANCE),
        modal.add_partner(cx.where(early, cx.mul(drive, decay), drive), DISTANCE),
    )


@triton.jit
def chain(drives, state, decays):
    """state ← a^STEPS · state + drive over a tile. Returns the state entering each chunk, and the last.

    Neighbouring chunks merge in pairs up a tree, and the states come back down it, all in the registers that
    the product left them in. Only the top two levels cross threads.
    """
    LEVELS: tl.constexpr = len(decays) - 3
    earlier = ()
    for level in tl.static_range(LEVELS):
        real, imaginary = _pairs(drives[0]), _pairs(drives[1])
        earlier += ((real[0], imaginary[0]),)
        drives = cx.mul_add(earlier[level], decays[level], (real[1], imaginary[1]))
    early_thread, thread_drive, drives = _pair_threads(drives, decays[LEVELS], 1)
    early_pair, pair_drive, drives = _pair_threads(drives, decays[LEVELS + 1], 2)
    states = cx.where(early_pair, state, cx.mul_add(state, decays[LEVELS + 1], pair_drive))
    states = cx.where(early_thread, states, cx.mul_add(states, decays[LEVELS], thread_drive))
    for level in tl.static_range(LEVELS - 1, -1, -1):
        states = modal.interleave(states, cx.mul_add(states, decays[level], earlier[level]))
    return states, cx.mul_add(state, decays[LEVELS + 2], drives)


@triton.jit
def chain_with_slopes(inlet, samples, carried, decays, TF32: tl.constexpr):
    """`chain` for the states Σ a^lag · u and for their derivatives by ζ, Σ lag · a^lag · u."""
    both = products.with_weighted(samples, -tl.arange(0, STEPS) + STEPS, TF32)
    drives, slope_drives = products.moments(inlet, both)
    states, state = chain(drives, carried[0], decays)
    slopes, slope = chain(cx.mul_add(states, cx.scale(decays[0], STEPS), slope_drives), carried[1], decays)
    return states, slopes, (state, slope)


@triton.jit
def pick(states, chosen):
    """The state of the chosen chunk in the thread that has it, and zero in the others."""
    return modal.total((tl.where(chosen, states[0], 0.0), tl.where(chosen, states[1], 0.0)))


@triton.jit
def _evaluate(exponent, decay, coefficients):
    """A thread's part of the polynomial in a of which it has eight coefficients."""
    even, odd = _pairs(coefficients)
    terms = even + odd * decay[0], odd * decay[1]
    for _ in tl.static_range(2):
        decay = cx.mul(decay, decay)
        real, imaginary = _pairs(terms[0]), _pairs(terms[1])
        terms = cx.mul_add((real[1], imaginary[1]), decay, (real[0], imaginary[0]))
    return cx.mul(terms, modal.power(exponent, 8 * modal.own_quarter()))


@triton.jit
def tail_moments(exponent, decay, tail):
    """Each thread's part of Σ a^lag · tail[lag] and Σ lag · a^lag · tail[lag] over one chunk's lags."""
    tail = tail[None, :].broadcast_to(MODES, STEPS).reshape(THREADS, STEPS // 4)
    return _evaluate(exponent, decay, tail), _evaluate(exponent, decay, tail * modal.own_places(STEPS))
