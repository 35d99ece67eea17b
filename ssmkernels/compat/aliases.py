"""The modules of mamba-ssm and causal-conv1d that we provide, and the import hook that makes them."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from ssmkernels.compat import block, cpp_functions, norms, references
from ssmkernels.nn import InferenceParams, Mamba
from ssmkernels.ops.causal_conv1d import causal_conv1d_fn
from ssmkernels.ops.causal_conv1d_update import causal_conv1d_update
from ssmkernels.ops.mamba_inner import mamba_inner_fn
from ssmkernels.ops.selective_scan import selective_scan_fn
from ssmkernels.ops.selective_state_update import selective_state_update

# The releases whose interfaces these are.
VERSIONS = {"mamba_ssm": "2.3.2.post1", "causal_conv1d": "1.7.0"}

_SCANS = [selective_scan_fn, mamba_inner_fn]
_CONVOLUTIONS = [causal_conv1d_fn, causal_conv1d_update]
MODULES: dict[str, list[Any]] = {
    "mamba_ssm": [*_SCANS, Mamba],
    "mamba_ssm.modules": [],
    "mamba_ssm.modules.block": [block.Block],
    "mamba_ssm.modules.mamba_simple": [Mamba],
    "mamba_ssm.ops": [],
    "mamba_ssm.ops.selective_scan_interface": [
        *_SCANS,
        references.selective_scan_ref,
        references.mamba_inner_ref,
    ],
    "mamba_ssm.ops.triton": [],
    "mamba_ssm.ops.triton.layer_norm": [norms.RMSNorm, norms.layer_norm_fn, norms.rms_norm_fn],
    "mamba_ssm.ops.triton.selective_state_update": [
        selective_state_update,
        references.selective_state_update_ref,
    ],
    "mamba_ssm.utils": [],
    "mamba_ssm.utils.generation": [InferenceParams],
    "causal_conv1d": _CONVOLUTIONS,
    "causal_conv1d.causal_conv1d_interface": [
        *_CONVOLUTIONS,
        references.causal_conv1d_ref,
        references.causal_conv1d_update_ref,
    ],
    "causal_conv1d.cpp_functions": [
        cpp_functions.causal_conv1d_fwd_function,
        cpp_functions.causal_conv1d_bwd_function,
        cpp_functions.causal_conv1d_update_function,
    ],
}


def install() -> None:
    if imported := [name for name in VERSIONS if sys.modules.get(name) is not None]:
        warnings.warn(
            f"{' and '.join(imported)} had been imported before ssmkernels.compat.install(). Later imports "
            "give ssmkernels, but names that were already imported do not change; call install() first",
            stacklevel=3,
        )
    for name in list(filter(_is_claimed, sys.modules)):
        del sys.modules[name]
    sys.meta_path.insert(0, FINDER)
    # Code reaches `mamba_ssm.ops.…` after importing only the root.
    for name in MODULES:
        importlib.import_module(name)


def _is_claimed(name: str) -> bool:
    return name.partition(".")[0] in VERSIONS


def _absence(name: str) -> str:
    return (
        f"ssmkernels stands in for {name.partition('.')[0]} in this process, and does not provide {name}; "
        "its docs/from-mamba-ssm.md lists what it does provide"
    )


class _Finder(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _is_claimed(fullname):
            return None
        if fullname not in MODULES:
            # With a `name`, `from mamba_ssm import Mamba2` would replace this error by a generic one.
            raise ModuleNotFoundError(_absence(fullname))
        # Python asks a package's finder for any name that `from … import` cannot find, so all are packages.
        return ModuleSpec(fullname, self, origin="ssmkernels", is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        def refuse(name: str) -> NoReturn:
            raise AttributeError(_absence(f"{module.__name__}.{name}"))

        provided = {value.__name__: value for value in MODULES[module.__name__]}
        vars(module).update(provided, __all__=list(provided), __getattr__=refuse)
        if module.__name__ in VERSIONS:
            vars(module)["__version__"] = VERSIONS[module.__name__]


FINDER = _Finder()
