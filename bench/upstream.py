"""mamba-ssm and causal-conv1d for tests and benchmarks, out of sight of everything else in the process.

`make dev` puts their Python sources in the environment's folder `upstream`, off `sys.path`: transformers
would take a visible `mamba_ssm` for a working one, and `ssmkernels.compat` claims the same names. Packages
that are installed in the ordinary way are preferred.
"""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

FOLDER = Path(sys.prefix, "upstream")
_PACKAGES = ("mamba_ssm", "causal_conv1d")
_KERNELS = ("selective_scan_cuda", "causal_conv1d_cuda")
_SCAN = "mamba_ssm.ops.selective_scan_interface"
_STEP = "mamba_ssm.ops.triton.selective_state_update"
_LAYER = "mamba_ssm.modules.mamba_simple"
_CONVOLUTION = "causal_conv1d.causal_conv1d_interface"

_loaded: dict[str, ModuleType] = {}


class Upstream(NamedTuple):
    selective_scan_fn: Callable[..., Any]
    selective_state_update: Callable[..., Any]
    causal_conv1d_fn: Callable[..., Any]
    causal_conv1d_update: Callable[..., Any]
    mamba_inner_fn: Callable[..., Any]
    Mamba: Any


def load(device: torch.device | str) -> Upstream:
    """Upstream's kernels for a GPU, and otherwise its reference functions under the kernels' names.

    The references lack some arguments and order others differently, so pass optional ones by keyword.
    Raises ImportError, with the cure, if what `device` needs is missing.
    """
    if torch.device(device).type != "cuda":
        return _references()
    if not all(hasattr(module(name), "__file__") for name in _KERNELS):
        raise ImportError("needs the CUDA kernels of mamba-ssm and causal-conv1d; see bench/upstream.sh")
    return public()


def public() -> Upstream:
    """The names that upstream exports. Without its kernels they can be inspected, but not called."""
    scan, convolution = module(_SCAN), module(_CONVOLUTION)
    return Upstream(
        scan.selective_scan_fn,
        module(_STEP).selective_state_update,
        convolution.causal_conv1d_fn,
        convolution.causal_conv1d_update,
        scan.mamba_inner_fn,
        module(_LAYER).Mamba,
    )


def module(name: str) -> Any:
    """One of upstream's modules, such as "mamba_ssm.modules.block"."""
    with _visible():
        return importlib.import_module(name)


@functools.cache
def _references() -> Upstream:
    convolution = module(_CONVOLUTION)

    def convolve(x: Any, weight: Any, bias: Any = None, **options: Any) -> Any:
        return convolution.causal_conv1d_ref(x, weight, bias, **options)

    scan = _second_copy(_SCAN, causal_conv1d_fn=convolve, selective_scan_fn=module(_SCAN).selective_scan_ref)
    # Without these three, the layer takes its own plain PyTorch paths.
    absent = dict.fromkeys(("causal_conv1d_fn", "causal_conv1d_update", "selective_state_update"))
    return Upstream(
        scan.selective_scan_ref,
        module(_STEP).selective_state_update_ref,
        convolve,
        convolution.causal_conv1d_update_ref,
        scan.mamba_inner_ref,
        _second_copy(_LAYER, selective_scan_fn=scan.selective_scan_ref, **absent).Mamba,
    )


def _second_copy(name: str, **replacements: Any) -> Any:
    """A module with some of its globals replaced. The first copy still serves GPUs."""
    spec = module(name).__spec__
    copy = importlib.util.module_from_spec(spec)
    with _visible():
        spec.loader.exec_module(copy)
    vars(copy).update(replacements)
    return copy


def _take_from_sys_modules() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] in _PACKAGES + _KERNELS]
    return {name: sys.modules.pop(name) for name in names}


@contextlib.contextmanager
def _visible() -> Iterator[None]:
    """While this lasts, upstream's names mean the packages on disk, whatever else has claimed them."""
    hidden = _take_from_sys_modules()
    sys.path.append(str(FOLDER))
    sys.meta_path.insert(0, PathFinder)
    try:
        sys.modules.update(_loaded or _roots())
        yield
    finally:
        _loaded.update(_take_from_sys_modules())
        sys.modules.update(hidden)
        sys.meta_path.remove(PathFinder)
        sys.path.remove(str(FOLDER))


def _roots() -> dict[str, ModuleType]:
    """mamba_ssm without its `__init__`, which imports transformers, and blanks for kernels not built."""
    mamba, convolution = map(PathFinder.find_spec, _PACKAGES)
    if mamba is None or convolution is None:
        raise ImportError("needs the sources of mamba-ssm and causal-conv1d; `make dev` installs them")
    blanks = {name: ModuleType(name) for name in _KERNELS if PathFinder.find_spec(name) is None}
    return {"mamba_ssm": importlib.util.module_from_spec(mamba), **blanks}
