"""The selective scan's arithmetic in Triton. csrc/math/selective.h derives the formulas.

A number is a tuple of one tensor if it is real and of two if it is complex. A chunk is (steps, states,
channels). Triton lays threads over the last axes, so each holds all steps of its states, and whatever is done
along the first axis here compiles to plain arithmetic on registers, or to nothing.
"""

import triton
import triton.language as tl

from ssmkernels.ops import triton_complex as cx
from ssmkernels.ops.selective_scan.triton_plan import CHUNK_STEPS

STEPS = tl.constexpr(CHUNK_STEPS)
LOG2_E, LN_2 = tl.constexpr(1.44269504), tl.constexpr(0.693147181)
# Stands for Δ in the decay of a packed sequence's first step.
RESTART = tl.constexpr(2.0**127)


@triton.jit
def add(a, b):
    return (a[0] + b[0],) if len(a) == 1 else cx.add(a, b)


@triton.jit
def conj(a):
    return a if len(a) == 1 else cx.conj(a)


@triton.jit
def scale(a, factor):
    return [part * factor for part in a]


@triton.jit
def mul(a, b):
    return (a[0] * b[0],) if len(a) == 1 else cx.mul(a, b)


@triton.jit
def mul_add(a, b, c):
    return (tl.fma(a[0], b[0], c[0]),) if len(a) == 1 else cx.mul_add(a, b, c)


@triton.jit
def where(condition, a, b):
    return (tl.where(condition, a[0], b[0]),) if len(a) == 1 else cx.where(condition, a, b)


@triton.jit
def for_all_steps(a):
    return [part[None] for part in a]


@triton.jit
def sum_steps(a):
    return [tl.sum(part, 0) for part in a]


@triton.jit
def at_step(a, K: tl.constexpr):
    # Sums of integers, because adding a floating-point zero does not fold away.
    chosen = tl.arange(0, STEPS)[:, None, None] == K
    bits = [tl.where(chosen, part.to(tl.int32, bitcast=True), 0) for part in a]
    return [tl.sum(part, 0).to(tl.float32, bitcast=True) for part in bits]


@triton.jit
def flip(a):
    return [tl.flip(part, 0) for part in a]


@triton.jit
def _keep_two(earlier, last, alone, next_earlier, next_last, next_alone):
    return tl.where(next_alone != 0, last, next_earlier), next_last, alone * 0


@triton.jit
def delay(a, first):
    """Each step takes the value of the one before it, and step 0 takes `first`."""
    alone = tl.full(a[0].shape, 1, tl.int32)
    delayed = ()
    for i in tl.static_range(len(a)):
        delayed += (tl.associative_scan((first[i].broadcast_to(a[i].shape), a[i], alone), 0, _keep_two)[0],)
    return delayed


@triton.jit
def _compose_real(a, v, next_a, next_v):
    return next_a * a, tl.fma(next_a, v, next_v)


@triton.jit
def _compose_complex(a_re, a_im, v_re, v_im, next_a_re, next_a_im, next_v_re, next_v_im):
    a = cx.mul((next_a_re, next_a_im), (a_re, a_im))
    v = cx.mul_add((next_a_re, next_a_im), (v_re, v_im), (next_v_re, next_v_im))
    return a[0], a[1], v[0], v[1]


@triton.jit
def compose(a, v):
    """The map h → A·h + v up to each step, from each step's own."""
    if len(a) == 1:
        maps = tl.associative_scan((a[0], v[0]), 0, _compose_real)
        return (maps[0],), (maps[1],)
    else:
        maps = tl.associative_scan((a[0], a[1], v[0], v[1]), 0, _compose_complex)
        return (maps[0], maps[1]), (maps[2], maps[3])


@triton.jit
def walk(a, v, h):
    """h[t] = a[t]·h[t-1] + v[t] at every step, from the h before the chunk."""
    first = tl.arange(0, STEPS)[:, None, None] == 0
    return compose(a, where(first, add(mul(a, for_all_steps(h)), v), v))[1]


@triton.jit
def walk_back(a, v, carry):
    """g[t] = a[t+1]*·g[t+1] + v[t] at every step, with `carry` as that product at the last."""
    one = tl.full((1, 1, 1), 1.0, tl.float32)
    return flip(walk(delay(flip(conj(a)), (one, one - one)), flip(v), carry))


@triton.jit
def decays(step, rate, PACKED: tl.constexpr):
    """exp(Δ·A), from rate = A·log2(e)."""
    modulus = tl.exp2(step * rate[0])
    if len(rate) == 1:
        a = (modulus,)
    else:
        sin, cos = cx.sin_cos_up_to_sign(step * rate[1] * (0.5 * LN_2))
        chord = 2.0 * modulus * sin
        a = (modulus - chord * sin, chord * cos)
    if PACKED:
        a = [tl.where(step == RESTART, 0.0, part) for part in a]
    return a


@triton.jit
def zero_sums(ROWS: tl.constexpr, CHANNELS: tl.constexpr):
    return tl.zeros((STEPS, ROWS, CHANNELS), tl.float32)


@triton.jit
def add_over_depth(total, terms):
    """Add up the states that one thread holds. `total` is (steps, rows, channels)."""
    if terms.shape[1] != total.shape[1]:
        DEPTH: tl.constexpr = terms.shape[1] // total.shape[1]
        terms = tl.sum(terms.reshape(STEPS, DEPTH, total.shape[1], total.shape[2]), 1)
    return total + terms


# The sums below move the summed axis to the front, so that one trip through shared memory brings a sum's
# terms into one thread. A sum across lanes would take up to five shuffles for each term.


@triton.jit
def sum_rows(terms):
    return tl.sum(terms.permute(1, 0, 2), 0)


@triton.jit
def sum_channels(first, second):
    """(2, states, steps). Two sums at once give each thread of a wide tile one to make."""
    terms = tl.join(first, second).permute(2, 3, 1, 0)
    return terms.reshape(terms.shape[1:]) if terms.shape[0] == 1 else tl.sum(terms, 0)
