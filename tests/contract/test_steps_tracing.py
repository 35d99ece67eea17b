"""Guarantees 7 and 9 for the decoding ops: tracing, and what only a GPU can show."""

import pytest
import torch

from tests.contract import layouts
from tests.contract.observers import OperatorLog
from tests.contract.steps import MAIN, PLAIN, POOLED, laid_out, on, over

pytestmark = pytest.mark.usefixtures("fresh_compiler")


class Wrapper(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, tensors):
        return self.step(**tensors)


def compiled(step, compiler="aot_eager"):
    call = torch.compile(Wrapper(step), fullgraph=True, dynamic=True, backend=compiler)
    return lambda **tensors: call(tensors)


def exported(step, tensors, **options):
    program = torch.export.export(Wrapper(step), (tensors,), **options).module()
    return lambda **tensors: program(tensors)


@over(POOLED)
def test_one_compilation_serves_every_batch(step, backend):
    if backend.emulated:
        pytest.skip("the CPU back end traces the same code; needs a GPU")
    call = compiled(step)
    for index, batch in enumerate((6, 2, 9)):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            step.check(on(backend, step.resized(batch=batch, slots=11).draw()), call)


@over(PLAIN)
def test_inductor_writes_a_slice_in_place(step, fused_backend):
    if fused_backend.emulated:
        pytest.skip("the CPU back end covers Inductor's CPU code; needs a GPU")
    tensors = laid_out(step, on(fused_backend, step.draw()), layouts.sliced)
    version = tensors[step.state]._version
    step.check(tensors, compiled(step, "inductor"))
    assert tensors[step.state]._version > version


@pytest.mark.parametrize("tracer", ["compile", "export"])
@over(PLAIN)
def test_a_traced_backward_pass_raises_only_when_it_runs(step, tracer, cpu_backend):
    call, tensors = compiled(step) if tracer == "compile" else exported(step, step.draw()), step.draw()
    tensors["x"].requires_grad_()
    out = step.check(tensors, call)
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


@over(PLAIN)
def test_compiling_with_a_state_that_has_a_history(step, cpu_backend):
    tensors = step.draw()
    tensors[step.state] = tensors[step.state].requires_grad_().clone()
    step.check(tensors, compiled(step))
    with pytest.raises(RuntimeError, match="no backward pass"):
        tensors[step.state].sum().backward()


@pytest.mark.parametrize("strict", [False, True], ids=["non_strict", "strict"])
@over(POOLED)
def test_export_takes_any_batch_and_strides(step, strict, cpu_backend):
    batch = torch.export.Dim("batch")
    dynamic = {name: {0: batch} if axes.startswith("batch") else None for name, axes in step.axes.items()}
    call = exported(step, step.draw(), dynamic_shapes=(dynamic,), strict=strict)
    step.check(laid_out(step, step.resized(batch=4).draw(), layouts.every_other), call)
    with pytest.raises(TypeError, match=r"^x has dtype torch\.int32"):
        call(**step.draw() | {"x": step.draw()["x"].int()})


@over(MAIN)
def test_opcheck(step, fused_backend):
    with OperatorLog() as log:
        step(**laid_out(step, on(fused_backend, step.draw()), layouts.axes_reversed))
    ((operator, arguments, _),) = log.calls
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@over(MAIN)
def test_cuda_graph(step, gpu_backend):
    """Capture also proves that the launch is on the current stream, and that nothing waits for the device."""
    captured, graph = on(gpu_backend, step.draw()), torch.cuda.CUDAGraph()
    step(**captured)
    with torch.cuda.graph(graph):
        out = step(**captured)
    for _ in range(2):
        for name, tensor in step.draw().items():
            captured[name].copy_(tensor)
        step.check(captured, lambda **_: (graph.replay(), out)[1])


@over(PLAIN)
def test_tensors_on_a_device_that_is_not_current(step, gpu_backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        step.check({name: tensor.to("cuda:1") for name, tensor in step.draw().items()})
