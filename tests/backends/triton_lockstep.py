"""Interprets all programs of a launch at once, for kernels whose programs all take the same branches.

The interpreter spends its time in Python, once for each operation of each program. Here every value has one
more axis, the last, with an entry for each program or a single one that they share. Elementwise operations
broadcast over it as they are, so only those that involve a shape are replaced.
"""

import contextlib
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_PACKAGES = ("ssmkernels.ops.s4d_",)
PROGRAMS_AT_ONCE = 64


def install():
    run = interpreter.GridExecutor.__call__

    def run_in_lockstep_if_able(self, *arguments, **options):
        if not self.fn.__module__.startswith(_PACKAGES):
            return run(self, *arguments, **options)
        programs = self.grid[0]
        self.grid = (-(-programs // PROGRAMS_AT_ONCE),)
        with _operations_on_all_of(programs), np.errstate(all="ignore"):
            return run(self, *arguments, **options)

    interpreter.GridExecutor.__call__ = run_in_lockstep_if_able


def _apply(function, *handles):
    """`function` sees the programs' axis first, which also keeps it outermost in memory."""
    result = function(*[handle.data.transpose(-1, *range(handle.data.ndim - 1)) for handle in handles])
    return TensorHandle(result.transpose(*range(1, result.ndim), 0), handles[0].dtype.scalar)


def _together(*handles):
    arrays = np.broadcast_arrays(*[handle.data for handle in handles])
    return [TensorHandle(array, handle.dtype) for array, handle in zip(arrays, handles, strict=True)]


def _common_value(tensor):
    first, *others = tensor.handle.data.tolist()
    assert all(other == first for other in others), "programs in lockstep must take the same branches"
    return first


def _splat(self, block, scalar):
    values = scalar.data.astype(interpreter._get_np_dtype(scalar.dtype))
    return TensorHandle(np.broadcast_to(values, (*block.shape, values.size)), scalar.dtype.scalar)


def _reduce(self, x, operation):
    axis = self.axis + 1
    reduced = _apply(lambda data: operation(data, axis, keepdims=self.keep_dims).astype(data.dtype), x.handle)
    shape = list(reduced.data.shape[:-1])
    return tl.tensor(reduced, tl.block_type(x.dtype, shape) if shape else x.dtype)


@contextlib.contextmanager
def _operations_on_all_of(programs):
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    dot, patch_tensor = InterpreterBuilder.create_dot, interpreter._patch_lang_tensor

    def program_id(self, axis):
        first = self.grid_idx[0] * PROGRAMS_AT_ONCE
        return TensorHandle(
            np.arange(first, min(first + PROGRAMS_AT_ONCE, programs), dtype=np.int32), tl.int32
        )

    def masked_load(self, pointers, mask, other, *options):
        handles = [*_together(pointers, mask), None] if other is None else _together(pointers, mask, other)
        loaded = load(self, *handles, *options)
        return _apply(np.ascontiguousarray, loaded)

    def product(self, sums, left, right, options):
        def multiply(*arrays):
            summed, *operands = map(TensorHandle, arrays, (sums.dtype, left.dtype, right.dtype))
            return dot(self, *operands, summed, *options).data

        return _apply(multiply, sums, left, right)

    def patch_tensor_for_agreement(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", _common_value)
        scope.set_attr(tensor, "__bool__", lambda self: self.type.is_block() or bool(_common_value(self)))

    operations = {
        "create_get_program_id": program_id,
        "create_masked_load": masked_load,
        "create_masked_store": lambda self, a, b, c, *options: store(self, *_together(a, b, c), *options),
        "create_dot": lambda self, left, right, sums, *options: product(self, sums, left, right, options),
        "create_splat": _splat,
        "create_make_range": lambda _, __, *ends: TensorHandle(
            np.arange(*ends, dtype=np.int32)[:, None], tl.int32
        ),
        "create_broadcast": lambda _, x, shape: _apply(lambda a: np.broadcast_to(a, (len(a), *shape)), x),
        "create_reshape": lambda _, x, shape, __: _apply(lambda a: a.reshape(len(a), *shape), x),
        "create_trans": lambda _, x, order: TensorHandle(x.data.transpose(*order, -1), x.dtype.scalar),
        "create_join": lambda _, *pair: _apply(lambda *arrays: np.stack(arrays, -1), *_together(*pair)),
        "create_split": lambda _, x: [TensorHandle(x.data[..., half, :], x.dtype.scalar) for half in (0, 1)],
        "create_gather": lambda _, x, at, axis: _apply(
            lambda *both: np.take_along_axis(*both, axis + 1), x, at
        ),
    }
    reductions = {
        "sum": lambda self, x: _reduce(self, x, np.sum),
        "min_max": lambda self, x, val_reduce_op, idx_reduce_op: _reduce(self, x, val_reduce_op),
    }
    with (
        mock.patch.multiple(InterpreterBuilder, **operations),
        mock.patch.multiple(interpreter.ReduceOps, **reductions),
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor_for_agreement),
    ):
        yield
