"""Upstream's `*_ref` names: our ops on their plain PyTorch back end."""

import inspect
from collections.abc import Callable
from typing import Any

from ssmkernels.backends import backend
from ssmkernels.ops.causal_conv1d import causal_conv1d_fn
from ssmkernels.ops.causal_conv1d_update import causal_conv1d_update
from ssmkernels.ops.mamba_inner import mamba_inner_fn
from ssmkernels.ops.selective_scan import selective_scan_fn
from ssmkernels.ops.selective_state_update import selective_state_update


def _reference(name: str, op: Callable[..., Any], leading: int, *others: str) -> Callable[..., Any]:
    """`op` with its first `leading` parameters and then `others`, as upstream's reference has them."""
    parameters = inspect.signature(op).parameters
    signature = inspect.Signature([parameters[key] for key in (*list(parameters)[:leading], *others)])

    def reference(*arguments: Any, **keywords: Any) -> Any:
        with backend("reference"):
            return op(**signature.bind(*arguments, **keywords).arguments)

    reference.__name__ = reference.__qualname__ = name
    reference.__doc__ = f"`ssmkernels.{op.__name__}` in plain PyTorch."
    vars(reference)["__signature__"] = signature
    return reference


selective_scan_ref = _reference("selective_scan_ref", selective_scan_fn, 10)
mamba_inner_ref = _reference("mamba_inner_ref", mamba_inner_fn, 15)
selective_state_update_ref = _reference("selective_state_update_ref", selective_state_update, 10)
causal_conv1d_update_ref = _reference("causal_conv1d_update_ref", causal_conv1d_update, 6)
causal_conv1d_ref = _reference(
    "causal_conv1d_ref",
    causal_conv1d_fn,
    3,
    "initial_states",
    "return_final_states",
    "final_states_out",
    "activation",
    "seq_idx",
)
