"""Guarantee 6: backward recomputes from checkpoints, and none are written when no gradient is needed."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.contract.cases import main_cases, over
from tests.contract.observers import OperatorLog, peak_bytes, total_bytes
from tests.contract.running import as_leaves, differentiate


def measured_size(case, backend):
    """Large enough that buffers of a fixed size do not count."""
    return (case.resized(batch=1, length=128) if backend.emulated else case.resized(length=2048)).widened(70)


@over(main_cases() + main_cases(precision="bfloat16"))
def test_peak_memory(case, fused_backend):
    inputs = measured_size(case, fused_backend).inputs(fused_backend)
    results = {}

    def work():
        results.update(differentiate(case.bind(), inputs, lambda _, output: torch.ones_like(output)))

    peak = total_bytes(inputs.values()) + peak_bytes(work, fused_backend.device)
    incoming = [result for name, result in results.items() if not name.startswith("d_")]
    unavoidable = total_bytes([*inputs.values(), *results.values(), *incoming])
    limit = case.op.memory_limit_on.get(fused_backend.name, case.op.memory_limit)
    assert unavoidable / 2 < peak <= limit * unavoidable


@over(main_cases())
def test_backward_keeps_only_inputs_and_checkpoints(case, fused_backend):
    leaves = as_leaves(measured_size(case, fused_backend).inputs(fused_backend))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        out = case.bind()(**leaves)["out"]
    given = {leaf.untyped_storage().data_ptr() for leaf in leaves.values()}
    extra = [tensor for tensor in saved if tensor.untyped_storage().data_ptr() not in given]
    assert saved
    assert total_bytes(extra) <= case.op.checkpoint_limit * out.nbytes


@pytest.mark.parametrize("reason", ["no_grad", "nothing_requires_grad"])
@over(main_cases())
def test_no_checkpoints_without_gradients(case, reason, fused_backend):
    inputs = case.inputs(fused_backend)
    with torch.set_grad_enabled(reason != "no_grad"), OperatorLog() as log:
        outputs = case.bind()(**(as_leaves(inputs) if reason == "no_grad" else inputs))
    written = tree_leaves([result for *_, result in log.calls])
    assert total_bytes(written) == total_bytes(outputs.values())
