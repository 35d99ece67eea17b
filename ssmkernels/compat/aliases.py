"""The modules of mamba-ssm and causal-conv1d that we provide, and the import hook that makes them."""

import importlib
import importlib.util
import re
import sys
import warnings
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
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

_PROBE = importlib.util.find_spec.__code__

_SCANS = [selective_scan_fn, mamba_inner_fn]
_CONVOLUTIONS = [causal_conv1d_fn, causal_conv1d_update]
_NORMS = [norms.RMSNorm, norms.layer_norm_fn, norms.rms_norm_fn]
MODULES: dict[str, list[Any]] = {
    "mamba_ssm": [*_SCANS, Mamba],
    "mamba_ssm.modules": [],
    "mamba_ssm.modules.block": [block.Block],
    "mamba_ssm.modules.mamba_simple": [Mamba, *_SCANS, *_CONVOLUTIONS, selective_state_update, *_NORMS],
    "mamba_ssm.ops": [],
    "mamba_ssm.ops.selective_scan_interface": [
        *_SCANS,
        references.selective_scan_ref,
        references.mamba_inner_ref,
    ],
    "mamba_ssm.ops.triton": [],
    "mamba_ssm.ops.triton.layer_norm": _NORMS,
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


def _is_probe() -> bool:
    """Whether `importlib.util.find_spec` called our finder, through `_find_spec`, rather than an import."""
    caller = sys._getframe(2).f_back
    return caller is not None and caller.f_code is _PROBE


class _Release(Distribution):
    """What `importlib.metadata` says of a package that we stand in for."""

    def __init__(self, package: str) -> None:
        self._package = package

    def read_text(self, filename: str) -> str | None:
        if filename != "METADATA":
            return None
        return (
            f"Metadata-Version: 2.1\nName: {self._package}\nVersion: {VERSIONS[self._package]}\n"
            "Summary: Provided by ssmkernels\n"
        )

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(DistributionFinder, Loader):
    def find_distributions(self, context: Any = None) -> list[Distribution]:
        """Answers only to a name, so that a record of the environment lists what is really installed."""
        package = re.sub("[-_.]+", "_", getattr(context, "name", None) or "").lower()
        return [_Release(package)] if package in VERSIONS else []

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _is_claimed(fullname):
            return None
        if fullname not in MODULES:
            if _is_probe():
                return None
            # With a `name`, `from mamba_ssm import Mamba2` would replace this error by a generic one.
            raise ModuleNotFoundError(_absence(fullname))
        # Python asks a package's finder for any name that `from … import` cannot find, so all are packages.
        return ModuleSpec(fullname, self, origin="ssmkernels", is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        def refuse(name: str) -> NoReturn:
            raise AttributeError(_absence(f"{module.__name__}.{name}"))

        provided = {value.__name__: value for value in MODULES[module.__name__]}
        vars(module).update(provided, __all__=list(provided), __file__=__file__, __getattr__=refuse)
        if module.__name__ in VERSIONS:
            vars(module)["__version__"] = VERSIONS[module.__name__]


FINDER = _Finder()
