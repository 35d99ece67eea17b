"""Guarantee 7: torch.compile, torch.export and opcheck."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.contract import layouts
from tests.contract.cases import all_cases, main_cases, over
from tests.contract.observers import OperatorLog
from tests.contract.running import differentiate
from tests.contract.tolerance import expect

pytestmark = pytest.mark.usefixtures("fresh_compiler")


class Wrapper(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.call = case.bind()

    def forward(self, tensors):
        return self.call(**tensors)


def compiled(case, compiler="aot_eager"):
    return torch.compile(case.bind(), fullgraph=True, dynamic=True, backend=compiler)


def exported(case, backend, **options):
    program = torch.export.export(Wrapper(case), (case.inputs(backend),), **options).module()
    return lambda **tensors: program(tensors)


@over(main_cases() + main_cases(states=False, packed=False))
def test_one_compilation_serves_every_length(case, fused_backend):
    call = compiled(case)
    for index, length in enumerate((33, 64, 129, 5)):
        resized = case.resized(length=length)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = differentiate(call, resized.inputs(fused_backend))
        expect(resized).check(results)


@over(case.resized(length=5) for case in all_cases(states=True, packed=True))
def test_every_variant_compiles_whole(case, cpu_backend):
    """The code that is traced is the same for all fused back ends."""
    expect(case).check(differentiate(compiled(case), case.inputs(cpu_backend)))


@over(case.resized(length=5) for case in main_cases())
def test_the_reference_compiles_whole(case, reference_backend):
    expect(case).check(differentiate(compiled(case), case.inputs(reference_backend)))


@over(main_cases())
def test_inductor(case, fused_backend):
    if fused_backend.emulated:
        pytest.skip("the CPU back end covers Inductor's CPU code; needs a GPU")
    inputs = layouts.laid_out(case, case.inputs(fused_backend), layouts.time_last)
    expect(case).check(differentiate(compiled(case, "inductor"), inputs))


@pytest.mark.parametrize("strict", [False, True], ids=["non_strict", "strict"])
@over(main_cases())
def test_export_with_any_batch_and_length(case, strict, fused_backend):
    dims = {"batch": torch.export.Dim("batch"), "length": torch.export.Dim("length")}
    dynamic = {name: [dims.get(axis) for axis in case.axes(name)] for name in case.arguments}
    call = exported(case.resized(batch=3), fused_backend, dynamic_shapes=(dynamic,), strict=strict)
    longer = case.resized(length=70)
    # Exported without gradients, and still able to give them.
    expect(longer).check(differentiate(call, longer.inputs(fused_backend)))


@over(case.resized(length=5) for case in main_cases())
def test_exported_program_takes_other_strides(case, backend):
    """Export records no copy for an example that is contiguous, and does not check strides later."""
    inputs = layouts.laid_out(case, case.inputs(backend), layouts.every_other)
    expect(case).check(differentiate(exported(case, backend), inputs))


@over(case.resized(length=9) for case in main_cases() + main_cases(states=False, packed=False))
def test_opcheck(case, fused_backend):
    with OperatorLog() as log:
        differentiate(case.bind(), layouts.laid_out(case, case.inputs(fused_backend), layouts.time_last))
    assert len(log.calls) >= 2
    for operator, arguments, _ in log.calls:
        differentiable = not operator.name().endswith("_backward")
        leaves = tree_map_only(
            torch.Tensor,
            lambda t, wanted=differentiable: t.detach().requires_grad_(wanted and t.requires_grad),
            arguments,
        )
        assert set(torch.library.opcheck(operator, leaves).values()) == {"SUCCESS"}
