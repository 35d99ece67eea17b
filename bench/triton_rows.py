"""The rows of `python -m bench static` for Triton kernels: resources, their checks, and counts."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from bench.disassembly import Compiled, compile_only

CONSUMER_SHARED_BYTES = 99 * 1024
_H100_MULTIPROCESSORS, _H100_SHARED_BYTES = 132, 228 * 1024
# Known misses of the no-spill rule: the assembler schedules this kernel up to the last register and often
# overshoots. The ceiling only catches a regression, as does any spill inside the inner loop.
_SPILL_CEILINGS = {"selective_backward": 48}
_SHARED_ACCESSES = ("LDS", "LDSM", "STS", "STSM", "LDGSTS")


class Call(NamedTuple):
    run: Callable[[], Any]  # calls the op's Triton back end on CPU tensors, which need no values
    main: bool = True  # whether it is a main configuration, which may not spill


def resident_warps(programs: int, resources: Mapping[str, int]) -> float:
    """How many warps of a launch one multiprocessor of an H100 holds at a time."""
    warps = resources["warps"]
    by_registers = 65536 // (32 * -(-resources["registers"] // 8) * 8) // warps
    by_shared = _H100_SHARED_BYTES // (resources["shared"] + 1024)
    return min(by_registers, by_shared, 64 // warps, 32, programs / _H100_MULTIPROCESSORS) * warps


def judge(launch: Compiled, resources: Mapping[str, int], main: bool) -> str:
    if resources["shared"] > CONSUMER_SHARED_BYTES:
        return "FAILS: shared"
    if not main or not resources["spilled"]:
        return "ok"
    if resources["spilled"] > _SPILL_CEILINGS.get(launch.kernel.name, 0):
        return "FAILS: spills"
    inner = launch.main_loop(2) - launch.main_loop(1)
    if not inner or inner["LDL"] + inner["STL"]:
        return "FAILS: spills in the inner loop"
    return "misses the no-spill rule"


def inspector(
    calls: Mapping[str, Call],
    updates: Callable[[Compiled], float | None],
    inner_turns: Callable[[Compiled], int] = lambda _: 1,
    on_tensor_cores: bool = False,
) -> Callable[[int, bool], Iterator[dict[str, Any]]]:
    """`updates` gives a thread's units of work in one turn of a launch's main loop, or None for no counts."""

    def inspect(capability: int, count: bool) -> Iterator[dict[str, Any]]:
        for name, call in calls.items():
            with compile_only(capability) as launches:
                call.run()
            for launch in {launch.kernel.hash: launch for launch in launches}.values():
                resources = launch.resources()
                row = {"call": name, "kernel": launch.kernel.name, "programs": launch.programs, **resources}
                row["resident warps"] = resident_warps(launch.programs, resources)
                if count and (work := updates(launch)):
                    if on_tensor_cores:
                        loop, row["outside the loop, in all"] = launch.product_loop()
                        row["products"] = (loop["HGMMA"] + loop["HMMA"]) / work
                        row["shared accesses"] = sum(loop[name] for name in _SHARED_ACCESSES) / work
                    else:
                        loop = launch.main_loop(inner_turns(launch))
                    row["instructions"] = loop.total() / work
                    row["exponentials"], row["shuffles"] = loop["MUFU"] / work, loop["SHFL"] / work
                yield row | {"verdict": judge(launch, resources, call.main)}

    return inspect
