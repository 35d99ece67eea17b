"""Makes Triton's interpreter fast enough for the tests, and closer to a GPU. Tried on Triton 3.6 and 3.9."""

import dataclasses
import functools

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from tests.backends import triton_lockstep


def install():
    _allow_tensors_as_indices()
    tl.condition.__bool__ = lambda self: bool(self.condition)  # Triton 3.6 takes every one as true.
    interpreter.ScanOps.generic_scan = _scan_by_doubling
    interpreter.InterpreterBuilder.create_fma = _fma_with_one_rounding
    interpreter.InterpreterBuilder.create_dot = _dot_as_tensor_cores_do
    interpreter.InterpretedFunction.__call__ = _call_device_function
    _round_to_nearest_bfloat16()
    _type_comparisons_as_masks()
    _reduce_by_xor_in_numpy()
    _drop_overflow_checks()
    _remember_types()
    triton_lockstep.install()


def _allow_tensors_as_indices():
    """Triton 3.6 cannot run `range(n)` on a run-time bound under NumPy 2.4."""
    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index


def _scan_by_doubling(self, operands):
    """Combine as a tree, as a GPU does. The stock left fold is slow and hides non-associative rules."""
    arrays = [np.moveaxis(operand.handle.data, self.axis, 0).copy() for operand in operands]
    dtypes = [operand.dtype for operand in operands]
    distance = 1
    while distance < len(arrays[0]):
        earlier = map(self.to_tensor, [np.roll(array, distance, 0) for array in arrays], dtypes)
        combined = self.combine_fn.fn(
            *earlier, *map(self.to_tensor, [array.copy() for array in arrays], dtypes)
        )
        for array, value in zip(arrays, combined if isinstance(combined, tuple) else [combined], strict=True):
            array[distance:] = value.handle.data[distance:]
        distance *= 2
    return list(map(self.to_tensor, [np.moveaxis(array, 0, self.axis).copy() for array in arrays], dtypes))


def _fma_with_one_rounding(self, x, y, z):
    exact = x.data.astype(np.float64) * y.data + z.data
    return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)


def _dot_as_tensor_cores_do(self, left, right, sums, input_precision, max_num_imprecise_acc):
    """The stock product reads bfloat16 as integers, and gives tf32 operands all of float32's bits."""

    def as_read(operand):
        if operand.dtype.scalar == tl.bfloat16:
            return _widen_bfloat16(operand.data)
        if operand.dtype.scalar == tl.float32 and input_precision.name == "TF32":
            return (operand.data.view(np.uint32) >> 13 << 13).view(np.float32)
        return operand.data.astype(np.float32)

    return interpreter.TensorHandle(as_read(left) @ as_read(right) + sums.data, sums.dtype.scalar)


_patch_for = functools.cache(interpreter._patch_lang)


def _call_device_function(self, *args, **kwargs):
    """The stock call patches all of `triton.language` again each time, which takes most of a kernel's run."""
    if not self.fn.__module__.startswith("ssmkernels"):
        _patch_for(self.fn)
    with np.errstate(all="ignore"):  # A GPU overflows in silence, and kernels discard such values by `where`.
        return self.rewrite()(*args, **kwargs)


def _reduce_by_xor_in_numpy():
    """`tl.flip` is made of such reductions, which the stock code takes one element at a time."""
    reduce = interpreter.ReduceOps.generic_reduce

    def reduce_quickly(self, operands):
        if self.combine_fn is not tl.standard._xor_combine:
            return reduce(self, operands)
        result = np.bitwise_xor.reduce(operands[0].handle.data, self.axis, keepdims=self.keep_dims)
        return self.to_tensor(result, operands[0].dtype)

    interpreter.ReduceOps.generic_reduce = reduce_quickly


def _drop_overflow_checks():
    """Each integer operation computes a condition for an assertion that only debug mode would make."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _remember_types():
    """Half of the interpreter's time goes into checking and wrapping the same few shapes again."""

    def remembering(construct, key_of):
        fields = {}

        def construct_once(self, *arguments):
            key = key_of(*arguments)
            if key not in fields:
                construct(self, *arguments)
                fields[key] = dict(vars(self))
            vars(self).update(fields[key])

        return construct_once

    tl.block_type.__init__ = remembering(
        tl.block_type.__init__, lambda element, shape: (element.name, *map(int, shape))
    )
    describe = remembering(tl.tensor.__init__, lambda _, type: type.name)

    def construct_tensor(self, handle, type):
        describe(self, handle, type)
        self.handle = handle

    tl.tensor.__init__ = construct_tensor


def _widen_bfloat16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _round_to_nearest_bfloat16():
    """The stock conversion truncates."""
    cast = interpreter.InterpreterBuilder.cast_impl

    def cast_with_rounding(self, source, target):
        if (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
            return interpreter.TensorHandle(_widen_bfloat16(source.data), tl.float32)
        if (source.dtype.scalar, target.scalar) != (tl.float32, tl.bfloat16):
            return cast(self, source, target)
        bits = source.data.view(np.uint32)
        rounded = np.where(np.isnan(source.data), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return interpreter.TensorHandle(rounded.astype(np.uint16), tl.bfloat16)

    interpreter.InterpreterBuilder.cast_impl = cast_with_rounding


def _type_comparisons_as_masks():
    """A comparison keeps its operands' type, so a scalar one stops being a mask when it is broadcast."""
    apply = interpreter.InterpreterBuilder.binary_op

    def apply_and_type(self, *arguments):
        result = apply(self, *arguments)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    interpreter.InterpreterBuilder.binary_op = apply_and_type
