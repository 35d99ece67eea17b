"""Run an unchanged script or module with `mamba_ssm` and `causal_conv1d` resolving to ssmkernels."""

import builtins
import pkgutil
import runpy
import sys
from pathlib import Path
from types import ModuleType

from ssmkernels.compat import install

USAGE = "usage: python -m ssmkernels.compat (SCRIPT | -m MODULE) [ARGUMENT ...]"

# What the interpreter itself calls for `-m`.
_run_module = runpy._run_module_as_main  # type: ignore[attr-defined]


def main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(f"{USAGE}\n\n{__doc__}")
        return
    is_module = arguments[:1] == ["-m"]
    arguments = arguments[is_module:]
    if not arguments or arguments[0].startswith("-"):
        sys.exit(USAGE)
    target = arguments[0]
    if not is_module and not Path(target).exists():
        sys.exit(f"the script {target!r} does not exist\n{USAGE}")
    install()
    sys.argv[:] = arguments
    # runpy's public functions undo this as the script ends, before its threads and exit handlers have.
    program = sys.modules["__main__"] = ModuleType("__main__")
    if is_module:
        _run_module(target)
    else:
        _run_script(Path(target).absolute(), program)


def _run_script(path: Path, program: ModuleType) -> None:
    """As `python SCRIPT` does, for a source file, a compiled one, a folder or a zip archive."""
    search_path = sys.path if sys.flags.safe_path else sys.path[1:]
    if pkgutil.get_importer(str(path)) is not None:
        sys.path[:] = [str(path), *search_path]
        _run_module("__main__", alter_argv=False)
        return
    if not sys.flags.safe_path:
        sys.path[0] = str(path.resolve().parent)
    with path.open("rb") as file:
        code = pkgutil.read_code(file) or compile(path.read_bytes(), str(path), "exec")
    vars(program).update(__file__=str(path), __builtins__=builtins)
    exec(code, vars(program))


if __name__ == "__main__":
    main(sys.argv[1:])
