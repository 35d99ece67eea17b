"""What the compiler makes of the real GPU launches. The counts guide tuning; none is a speed."""

import importlib
import os
import pkgutil

from tabulate import tabulate

from bench import launches

MODULES = [module.name for module in pkgutil.iter_modules(launches.__path__)]


def run(capabilities: list[int], modules: list[str]) -> int:
    """Print a table for each module and architecture. Returns 1 if a launch fails its check, else 0."""
    # Line tables change no instruction, and slow the assembler and the disassembler down.
    os.environ.setdefault("TRITON_DISABLE_LINE_INFO", "1")
    print("Counts are per state update or output; resident warps per H100 multiprocessor.")
    failed = False
    for name in modules:
        inspect = importlib.import_module(f"{launches.__name__}.{name}").inspect
        for capability in capabilities:
            # Disassembling is slow and checks nothing, so only the last architecture gets counts.
            rows = list(inspect(capability, capability == capabilities[-1]))
            print(f"\n{name}, sm_{capability}\n\n{tabulate(rows, 'keys', 'github', floatfmt='.1f')}")
            failed |= any(row["verdict"].startswith("FAILS") for row in rows)
    return int(failed)
