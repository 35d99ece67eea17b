"""Complex numbers in Triton, as (real, imaginary) tuples of float32 tensors.

In memory a number is one word of twice its parts' width. Moving whole words keeps both parts in one thread
whatever layout the compiler picks.
"""

import triton
import triton.language as tl


@triton.jit
def add(a, b):
    return a[0] + b[0], a[1] + b[1]


@triton.jit
def conj(a):
    return a[0], -a[1]


@triton.jit
def scale(a, factor):
    return a[0] * factor, a[1] * factor


@triton.jit
def mul(a, b):
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


@triton.jit
def mul_add(a, b, c):
    """a·b + c in four fused multiply-adds."""
    return a[0] * b[0] + (c[0] - a[1] * b[1]), a[0] * b[1] + (c[1] + a[1] * b[0])


@triton.jit
def reciprocal(a):
    # Scaled first, so that the squares neither overflow nor vanish.
    shrink = 1.0 / tl.maximum(tl.abs(a[0]), tl.abs(a[1]))
    unit = scale(a, shrink)
    return scale(conj(unit), shrink / (unit[0] * unit[0] + unit[1] * unit[1]))


@triton.jit
def sin_cos_up_to_sign(angle):
    """±(sin, cos). The hardware's sine is good to 4e-7 absolute, which a long memory would multiply."""
    half_turns = tl.fma(angle, 0.318309886, 12582912.0) - 12582912.0
    angle = tl.fma(half_turns, 8.74227766e-8, tl.fma(half_turns, -3.14159274, angle))
    # Past 2^22 turns float32 holds no phase, and the reduction leaves the polynomials' range.
    angle = tl.clamp(angle, -1.7, 1.7, propagate_nan=tl.PropagateNan.ALL)
    square = angle * angle
    sin = -0.166666597 + square * (0.00833306648 + square * (-0.000198094334 + square * 2.60510637e-6))
    cos = 0.0416666567 + square * (-0.00138885831 + square * (2.4769919e-5 + square * -2.62020279e-7))
    return angle + angle * square * sin, 1.0 + square * (-0.5 + square * cos)


@triton.jit
def where(condition, a, b):
    return tl.where(condition, a[0], b[0]), tl.where(condition, a[1], b[1])


@triton.jit
def as_words(pointer):
    """A pointer to real pairs, which must be aligned to a pair, as a pointer to words."""
    if pointer.dtype.element_ty.primitive_bitwidth == 32:
        return pointer.to(tl.pointer_type(tl.uint64))
    else:
        return pointer.to(tl.pointer_type(tl.uint32))


@triton.jit
def unpack(word, DTYPE: tl.constexpr):
    if DTYPE == tl.float32:
        return word.to(tl.uint32).to(DTYPE, bitcast=True), (word >> 32).to(tl.uint32).to(DTYPE, bitcast=True)
    elif DTYPE == tl.bfloat16:
        return (word << 16).to(tl.float32, bitcast=True), (word >> 16 << 16).to(tl.float32, bitcast=True)
    else:
        real, imaginary = word.to(tl.uint16), (word >> 16).to(tl.uint16)
        return real.to(DTYPE, bitcast=True).to(tl.float32), imaginary.to(DTYPE, bitcast=True).to(tl.float32)


@triton.jit
def pack(a, DTYPE: tl.constexpr):
    if DTYPE == tl.float32:
        real, imaginary = a[0].to(tl.uint32, bitcast=True), a[1].to(tl.uint32, bitcast=True)
        return real.to(tl.uint64) | imaginary.to(tl.uint64) << 32
    else:
        real, imaginary = (
            a[0].to(DTYPE).to(tl.uint16, bitcast=True),
            a[1].to(DTYPE).to(tl.uint16, bitcast=True),
        )
        return real.to(tl.uint32) | imaginary.to(tl.uint32) << 16


@triton.jit
def load(pointer, index, mask):
    """Number `index` of an aligned array of pairs; zero where masked."""
    return unpack(tl.load(as_words(pointer) + index, mask, other=0), pointer.dtype.element_ty)


@triton.jit
def load_unaligned(pointer, index, mask):
    """`load` for a user's float32 tensor, which may start in the middle of a word."""
    return tl.load(pointer + 2 * index, mask, other=0.0), tl.load(pointer + 2 * index + 1, mask, other=0.0)


@triton.jit
def store(pointer, index, a, mask):
    tl.store(as_words(pointer) + index, pack(a, pointer.dtype.element_ty), mask)
