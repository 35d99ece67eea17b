"""The launches of the CUDA long convolution, and the limits that they are held to.

Counts are for each sample, on the longest way through a kernel: its largest radix and its dearest dtype.
"""

import collections
import shutil
from collections.abc import Iterator
from typing import Any

from bench import static_cuda
from bench.cases.fft_conv import SHAPES
from bench.triton_rows import CONSUMER_SHARED_BYTES, resident_warps
from ssmkernels.backends import cuda
from ssmkernels.ops.fft_conv import cuda_plan

_H100_MULTIPROCESSORS, _WARPS = 132, cuda_plan.THREADS // 32
_PASSES = ("forward", "backward")
_MANGLED = {"block": "7SamplesENS0_9BlockTile", "cluster": "7SamplesENS0_11ClusterTile", "core": "6Points"}
# Instructions for each slot, forward and backward. They catch regressions.
_CEILINGS = {"block": (140, 270), "cluster": (175, 335)}
_SHARED_OPCODES = ("LDS", "STS", "LD", "ST")  # The last two reach the other blocks of a cluster.


def inspect(capability: int, count: bool) -> Iterator[dict[str, Any]]:
    if not shutil.which("nvcc"):
        yield {"verdict": "FAILS: needs nvcc on PATH, which `make nvcc` provides"}
        return
    with static_cuda.compiled("fft", capability, _H100_MULTIPROCESSORS) as library:
        sizes = cuda.ask("fft_conv_shared_bytes", 4)
        shared = {"block": sizes[:2], "cluster": sizes[2:], "core": sizes[:2]}
        for shape in SHAPES:
            yield from _inspect_call(library, shape, shared, count, capability >= 90)
        for kernel in ("split", "join", "transposeIt", "transposeIj"):
            resources = library.resources(f"fft_{kernel}")
            label = kernel.replace("It", ", 2 bytes").replace("Ij", ", 4 bytes")
            yield {"kernel": label, **resources, "verdict": "FAILS: spills" if resources["spilled"] else "ok"}


def _inspect_call(
    library: static_cuda.Library,
    shape: tuple[int, ...],
    shared: dict[str, list[int]],
    count: bool,
    has_clusters: bool,
) -> Iterator[dict[str, Any]]:
    batch, length, channels = shape
    transform = cuda_plan.make_plan(channels, length, length, has_clusters).transform
    kind = "core" if transform.levels else "cluster" if transform.blocks > 1 else "block"
    lines = channels * transform.size // (transform.radix * cuda_plan.THREADS)
    groups = cuda_plan.channel_groups(lines, transform.radix)
    blocks = groups * cuda_plan.divide_up(batch, cuda_plan.run_items(groups, batch, _H100_MULTIPROCESSORS))
    for index, name in enumerate(_PASSES):
        symbol = f"fft_{name}INS0_{_MANGLED[kind]}"
        resources = library.resources(symbol) | {"shared": shared[kind][index], "warps": _WARPS}
        row = {
            "call": shape,
            "kernel": f"{name}, {kind}",
            "size": transform.size,
            "blocks": blocks,
            **resources,
        }
        row["resident warps"] = warps = resident_warps(blocks, resources)
        checks = {"shared": resources["shared"] <= CONSUMER_SHARED_BYTES, "spills": not resources["spilled"]}
        checks["warps"] = warps >= 0.95 * _WARPS * min(batch, 2)
        if count and kind in _CEILINGS:
            way = library.longest_way(symbol)
            row |= _counts(way, groups * cuda_plan.THREADS / (channels * length))
            checks["instructions"] = way.total() <= _CEILINGS[kind][index] * cuda_plan.SLOTS
            checks["atomics"] = not any(opcode.startswith(("ATOM", "RED")) for opcode in way)
        failures = [check for check, passed in checks.items() if not passed]
        yield row | {"verdict": f"FAILS: {', '.join(failures)}" if failures else "ok"}


def _counts(way: collections.Counter[str], threads_per_sample: float) -> dict[str, float]:
    widths = {"": 4, ".64": 8, ".128": 16}
    shared = sum(way[opcode + suffix] * size for opcode in _SHARED_OPCODES for suffix, size in widths.items())
    return {
        "instructions": way.total() * threads_per_sample,
        "arithmetic": sum(way[opcode] for opcode in ("FADD", "FMUL", "FFMA")) * threads_per_sample,
        "shared traffic, B": shared * threads_per_sample,
        "barriers a window": way["BAR"] + way["UCGABAR_WAIT"],
    }
