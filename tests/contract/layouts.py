"""Ways to lay the same values out in memory. Each takes a tensor and its axes; gaps hold poison."""

import ctypes
import mmap

import torch

from tests.contract.running import differentiate, is_differentiable, random_gradient


def _poison(tensor, shape):
    return tensor.new_full(shape, torch.nan if is_differentiable(tensor) else -1)


def _stored_as(tensor, order):
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(tensor.ndim)])


def time_last(tensor, axes):
    return _stored_as(tensor, sorted(range(tensor.ndim), key=lambda dim: axes[dim] == "length"))


def time_first(tensor, axes):
    return _stored_as(tensor, sorted(range(tensor.ndim), key=lambda dim: axes[dim] != "length"))


def axes_reversed(tensor, axes):
    return _stored_as(tensor, list(range(tensor.ndim))[::-1])


def every_other(tensor, axes):
    buffer = _poison(tensor, [2 * size for size in tensor.shape])
    return buffer[(slice(None, None, 2),) * tensor.ndim].copy_(tensor)


def sliced(tensor, axes):
    """Dense rows with odd gaps between them, like one part of a wider projection."""
    pads = [0 if isinstance(axis, int) else 3 for axis in axes]
    buffer = _poison(tensor, [size + pad for size, pad in zip(tensor.shape, pads, strict=True)])
    return buffer[tuple(slice(pad, None) for pad in pads)].copy_(tensor)


def misaligned(tensor, axes):
    return _poison(tensor, [tensor.numel() + 1])[1:].view(tensor.shape).copy_(tensor)


def lazily_signed(tensor, axes):
    """Memory that holds the conjugate or the negative, and a flag that says so, as in `z.conj().imag`."""
    if tensor.is_complex():
        return tensor.conj_physical().conj()
    return torch._neg_view(-tensor) if tensor.is_floating_point() else tensor


def fenced(tensor, axes):
    """Ending where an unreadable page begins, so reading past it crashes. A GPU has compute-sanitizer."""
    if not tensor.is_cpu:
        return tensor
    readable = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, readable + mmap.PAGESIZE)
    view = torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.numel(), offset=readable - tensor.nbytes)
    fence = ctypes.c_void_p(view.data_ptr() + tensor.nbytes)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return view.view(tensor.shape).copy_(tensor)


def far_apart(tensor, dim):
    """Three slices along `dim`, 2^30 elements apart: the stride fits 32 bits, the last offset does not."""
    slices = tensor.movedim(dim, 0).contiguous()
    assert len(slices) == 3
    # Raw storage is never filled, so on a CPU only the pages in use exist.
    storage = torch.UntypedStorage((2**31 + slices[0].numel()) * tensor.itemsize, device=tensor.device)
    spread = tensor.new_empty(0).set_(storage, 0, slices.shape, (2**30, *slices.stride()[1:]))
    return spread.copy_(slices).movedim(0, dim)


COMMON = [time_last, every_other, misaligned]
RARE = [time_first, axes_reversed, sliced, lazily_signed]


def laid_out(case, tensors, layout):
    return {name: layout(tensor, case.axes(name)) for name, tensor in tensors.items()}


def run_in_layout(case, backend, layout, drawn=None):
    """Forward and backward, with every argument and incoming gradient in `layout`."""
    return differentiate(
        case.bind(),
        laid_out(case, case.inputs(backend, drawn), layout),
        lambda name, output: layout(random_gradient(name, output), case.axes(name)),
    )
