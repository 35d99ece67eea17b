"""Run an unchanged script or module with `mamba_ssm` and `causal_conv1d` resolving to ssmkernels."""

import runpy
import sys
from pathlib import Path

from ssmkernels.compat import install

USAGE = "usage: python -m ssmkernels.compat (SCRIPT | -m MODULE) [ARGUMENT ...]"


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
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(target).resolve().parent)  # As `python SCRIPT` has it.
    runpy.run_path(str(Path(target).absolute()), run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
