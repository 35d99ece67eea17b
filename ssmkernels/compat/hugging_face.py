"""What transformers needs beyond the two module names. Nothing here imports it before the user does."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch

from ssmkernels.compat.aliases import VERSIONS
from ssmkernels.nn.submodules import is_plain

_DECORATOR = "use_kernel_func_from_hub_with_fallback"


def install() -> None:
    sys.meta_path.insert(0, _AdaptOnImport())
    for name, adapt in _ADAPTERS.items():
        if module := sys.modules.get(name):
            adapt(module)
    for name, module in list(sys.modules.items()):
        if name.startswith("transformers.models.") and ".modeling_" in name:
            _look_up_again(module)


def _allow_cpu(hub_kernels: ModuleType) -> None:
    """transformers sends these packages CUDA tensors only."""
    devices = getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {})
    for package in VERSIONS.keys() & devices.keys():
        devices[package] = (*devices[package], "cpu")


def _guard_shortcut(mixer_name: str, module: ModuleType) -> None:
    """Keep a mixer from calling `mamba_inner_fn` where that is not the function that it otherwise computes.

    It takes that shortcut whenever it is training. The longer way runs on our kernels as well.
    """
    if not hasattr(module, "mamba_inner_fn"):
        return
    mixer_type = getattr(module, mixer_name)
    forward = mixer_type.forward

    @functools.wraps(forward)
    def guarded(self: Any, *arguments: Any, **keywords: Any) -> Any:
        mask = arguments[2] if len(arguments) > 2 else keywords.get("attention_mask")
        if not self.training or (mask is None and _shortcut_is_exact(self)):
            return forward(self, *arguments, **keywords)
        # A twin, because other threads may be reading the mixer's mode. Submodules keep their own.
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        twin.training = False
        return forward(twin, *arguments, **keywords)

    mixer_type.forward = guarded


def _shortcut_is_exact(mixer: Any) -> bool:
    return (
        is_plain(mixer.x_proj)
        and is_plain(mixer.out_proj)
        and mixer.activation in ("silu", "swish")
        # Falcon-Mamba normalises Δ before its projection, and `mamba_inner_fn` after it.
        and not hasattr(mixer, "rms_eps")
    )


_ADAPTERS: dict[str, Callable[[ModuleType], None]] = {
    "transformers.integrations.hub_kernels": _allow_cpu,
    "transformers.models.mamba.modeling_mamba": functools.partial(_guard_shortcut, "MambaMixer"),
    "transformers.models.falcon_mamba.modeling_falcon_mamba": functools.partial(
        _guard_shortcut, "FalconMambaMixer"
    ),
}


class _AdaptOnImport(MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(fullname, path) if fullname in _ADAPTERS else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == fullname:  # A zip archive has one loader for a whole folder.
                    _ADAPTERS[fullname](module)

            spec.loader.exec_module = execute_and_adapt
        return spec


def _look_up_again(module: ModuleType) -> None:
    """A model's module chooses its kernels as it is imported. Make one that already was choose again."""
    if "causal_conv1d_fn" not in vars(module):
        return
    renewed = [name for name, value in vars(module).items() if _renew(_dispatcher_in(value))]
    if "causal_conv1d_fn" not in renewed:
        warnings.warn(
            f"{module.__name__} chose its kernels before ssmkernels.compat.install(), and will not use "
            "ssmkernels; call install() before importing the model",
            stacklevel=4,
        )


def _dispatcher_in(value: object) -> Any:
    """The closure that holds transformers' choice of a kernel, if `value` is one or wraps one."""
    if isinstance(value, torch.nn.Module):
        value = _captured_by(type(value).forward).get("func")
    return value if inspect.isfunction(value) and _DECORATOR in value.__code__.co_qualname else None


def _renew(dispatcher: Any) -> bool:
    """Change the closure in place, because the model's classes hold references to it as well."""
    choice = _captured_by(dispatcher)
    if choice.get("package") not in VERSIONS or not {"func_name", "torch_function"} <= choice.keys():
        return False
    decorate = dispatcher.__globals__[_DECORATOR](choice["func_name"], choice["package"])
    fresh = _dispatcher_in(decorate(choice["torch_function"]))
    for old, new in zip(dispatcher.__closure__, fresh.__closure__, strict=True):
        old.cell_contents = new.cell_contents
    return True


def _captured_by(function: object) -> Mapping[str, Any]:
    return inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
