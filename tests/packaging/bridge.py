"""Sends every call of a CPU kernel to a library in another process, such as an emulator running bridge.cpp.

It knows no op. A kernel takes one struct of 64-bit fields, and a field is a pointer if Python has just got
that number from `Tensor.data_ptr` or `ctypes.addressof`.
"""

import array
import contextlib
import ctypes
import functools
from unittest import mock

import torch

from ssmkernels.backends import cpu
from tests.packaging.building import run

_ALIGNMENT = 64  # that of torch's allocator


@contextlib.contextmanager
def kernels_in_process(command, scratch_file):
    """`command` starts the bridge, up to and including its argument LIBRARY."""
    # For each address taken: the start and size of its allocation, and an owner to keep that alive.
    allocations = {}
    data_ptr, addressof = torch.Tensor.data_ptr, ctypes.addressof

    def note_tensor(tensor):
        storage = tensor.untyped_storage()
        allocations[data_ptr(tensor)] = storage.data_ptr(), storage.nbytes(), storage
        return data_ptr(tensor)

    def note_array(table):
        allocations[addressof(table)] = addressof(table), ctypes.sizeof(table), table
        return addressof(table)

    def call(kernel, struct):
        fields, image = array.array("q", struct), bytearray(len(struct))
        pointers = [index for index, value in enumerate(fields) if value and value in allocations]
        offsets = {}
        for index in pointers:
            start, size, _ = allocations[fields[index]]
            if (start, size) not in offsets:
                image += bytes(-len(image) % _ALIGNMENT)
                offsets[start, size] = len(image)
                image += ctypes.string_at(start, size)
            fields[index] += offsets[start, size] - start
        scratch_file.write_bytes(fields.tobytes() + image[len(struct) :])
        run(*command, kernel, scratch_file, *map(str, pointers))
        result = scratch_file.read_bytes()
        for (start, size), offset in offsets.items():
            ctypes.memmove(start, result[offset : offset + size], size)
        allocations.clear()
        return 0

    with (
        mock.patch.object(torch.Tensor, "data_ptr", note_tensor),
        mock.patch.object(ctypes, "addressof", note_array),
        mock.patch.object(cpu, "_kernel", lambda kernel: functools.partial(call, kernel)),
    ):
        yield
