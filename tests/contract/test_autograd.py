"""Guarantee 7: activation checkpointing, DDP, and derivatives other than one plain backward pass."""

import socket

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import ssmkernels
from tests.contract.cases import main_cases, over
from tests.contract.running import as_leaves, differentiate, is_differentiable, random_gradient, run
from tests.contract.tolerance import GRADIENT_BOUND, assert_same_bits, expect, relative_error, widen


@pytest.mark.parametrize("reentrant", [False, True], ids=["non_reentrant", "reentrant"])
@over(main_cases())
def test_activation_checkpointing(case, reentrant, backend):
    leaves = as_leaves(case.inputs(backend))
    names = ["out", "last_state"][: 1 + case.states]

    def positional(*tensors):
        return tuple(case.bind()(**dict(zip(leaves, tensors, strict=True))).values())

    outputs = dict(zip(names, checkpoint(positional, *leaves.values(), use_reentrant=reentrant), strict=True))
    expect(case).check(outputs | backward_into(leaves, outputs))


def backward_into(leaves, outputs, **options):
    """Gradients through `.backward()`, which reentrant checkpointing and DDP need."""
    torch.autograd.backward(
        list(outputs.values()), [random_gradient(*item) for item in outputs.items()], **options
    )
    return {f"d_{name}": leaf.grad for name, leaf in leaves.items() if leaf.requires_grad}


@pytest.fixture
def _process_group(tmp_path, monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Layer(torch.nn.Module):
    def __init__(self, call, weights):
        super().__init__()
        self.call, self.weights = call, torch.nn.ParameterDict(weights)

    def forward(self, **activations):
        return self.call(**activations, **self.weights)


@pytest.mark.usefixtures("_process_group")
@over(main_cases())
def test_distributed_data_parallel(case, backend):
    inputs = case.inputs(backend)
    shared = [name for name in inputs if "batch" not in case.axes(name) and is_differentiable(inputs[name])]
    layer = Layer(case.bind(), {name: inputs.pop(name) for name in shared})
    model = torch.nn.parallel.DistributedDataParallel(layer)
    # DDP reports a parameter that got no gradient at the start of the next step.
    for _ in range(2):
        model.zero_grad()
        activations = as_leaves(inputs)
        outputs = model(**activations)
        expect(case).check(outputs | backward_into(activations | dict(layer.weights), outputs))


@over(main_cases())
def test_backward_twice_through_one_graph(case, fused_backend):
    leaves = as_leaves(case.inputs(fused_backend))
    outputs = case.bind()(**leaves)
    first = {
        name: gradient.clone() for name, gradient in backward_into(leaves, outputs, retain_graph=True).items()
    }
    assert_same_bits(backward_into(leaves, outputs), {name: 2 * gradient for name, gradient in first.items()})


@over(main_cases())
def test_outputs_may_be_changed_in_place(case, fused_backend):
    def call(**tensors):
        return {name: output.mul_(2).div_(2) for name, output in case.bind()(**tensors).items()}

    assert_same_bits(differentiate(call, case.inputs(fused_backend)), run(case, fused_backend))


@over(main_cases())
def test_changing_an_input_before_backward_is_an_error(case, fused_backend):
    inputs = case.inputs(fused_backend)
    out = case.bind()(**as_leaves(inputs))["out"]
    inputs[case.main_input].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def gradient_of_a_penalty(case, inputs):
    leaves = as_leaves(inputs)
    wanted = [leaf for leaf in leaves.values() if leaf.requires_grad]
    # Linear in the output, for which `once_differentiable` would silently drop the op's share.
    loss = case.bind()(**leaves)["out"].sum() + sum(leaf.abs().square().sum() for leaf in wanted)
    first = torch.autograd.grad(loss, wanted, create_graph=True)
    return torch.autograd.grad(sum(gradient.abs().square().sum() for gradient in first), wanted)


@over(main_cases())
def test_second_derivative_is_right_or_a_clear_error(case, backend):
    with ssmkernels.backend("reference"):
        exact = gradient_of_a_penalty(case, {name: widen(tensor) for name, tensor in case.draw().items()})
    try:
        actual = gradient_of_a_penalty(case, case.inputs(backend))
    except RuntimeError as error:
        assert backend.fused, "the reference is the cure that the error names"
        assert case.op.name in str(error) and "second derivative" in str(error)
    else:
        assert max(map(relative_error, actual, exact)) <= GRADIENT_BOUND
