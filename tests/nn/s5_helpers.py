"""What the tests of the S5 layer share."""

import copy

import torch

import ssmkernels
from tests.contract.running import as_leaves, random_gradient
from tests.contract.tolerance import float32_bound, relative_error, widen

# The contract suite's sizes, so that a GPU compiles few more kernels for these tests.
BATCH, LENGTH, WIDTH, STATE = 2, 33, 6, 4


def make_layer(**options):
    return ssmkernels.nn.S5(WIDTH, STATE, **options)


def make_inputs(length=LENGTH, state=False):
    """A signal and a step scale for each token."""
    inputs = {"signal": torch.randn(BATCH, length, WIDTH), "step_scale": torch.rand(BATCH, length) + 0.5}
    return inputs | {"state": torch.randn(BATCH, STATE, dtype=torch.complex64)} if state else inputs


def run_layer(layer, inputs, call=None, **options):
    """Outputs, and each input's and parameter's gradient as "d_<name>". `call` stands in for `layer`."""
    device = layer.seq.D.device
    leaves = as_leaves({name: tensor.to(device) for name, tensor in inputs.items()})
    result = (layer if call is None else call)(**leaves, **options)
    outputs = (
        dict(zip(("out", "last_state"), result, strict=True))
        if isinstance(result, tuple)
        else {"out": result}
    )
    wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad} | dict(
        layer.named_parameters()
    )
    incoming = [random_gradient(*item) for item in outputs.items()]
    gradients = torch.autograd.grad(list(outputs.values()), list(wanted.values()), incoming)
    return outputs | {f"d_{name}": gradient for name, gradient in zip(wanted, gradients, strict=True)}


def widened(inputs):
    return {name: widen(tensor) for name, tensor in inputs.items()}


def run_exactly(layer, inputs, **options):
    """`run_layer` in float64 on the reference."""
    with ssmkernels.backend("reference"):
        return run_layer(copy.deepcopy(layer).cpu().double(), widened(inputs), **options)


def assert_agree(results, expected, bound=None):
    """Within `bound`, or else within the contract's bounds for float32."""
    assert results.keys() == expected.keys()
    for name, result in results.items():
        assert relative_error(result, expected[name]) <= (bound or float32_bound(name)), name
