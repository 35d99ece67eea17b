"""Running a call forward and backward."""

import torch


def is_differentiable(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def as_leaves(tensors):
    """The same memory and strides, with gradients wanted wherever they exist."""
    return {
        name: tensor.detach().requires_grad_(is_differentiable(tensor)) for name, tensor in tensors.items()
    }


def draw_gradient(name, output):
    """An incoming gradient for `output`, in single precision on the CPU, the same every time."""
    dtype = torch.complex64 if output.is_complex() else torch.float32
    return torch.randn(output.shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(name.encode())))


def random_gradient(name, output):
    return draw_gradient(name, output).to(output)


def differentiate(call, tensors, incoming=random_gradient):
    """Every output of `call` and, as "d_<argument>", every gradient.

    `incoming(name, output)` gives the gradient that flows into an output.
    """
    leaves = as_leaves(tensors)
    outputs = call(**leaves)
    wanted = {f"d_{name}": leaf for name, leaf in leaves.items() if leaf.requires_grad}
    gradients = torch.autograd.grad(
        list(outputs.values()),
        list(wanted.values()),
        [incoming(*item) for item in outputs.items()],
        materialize_grads=True,
    )
    return {name: output.detach() for name, output in outputs.items()} | dict(
        zip(wanted, gradients, strict=True)
    )


def run(case, backend):
    return differentiate(case.bind(), case.inputs(backend))
