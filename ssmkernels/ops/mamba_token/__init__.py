"""One token through a whole Mamba layer, in one call on a CPU and four launches on a GPU.

With one row to multiply, the layer is bound by reading its weights and by the cost of each call. The op has
no reference of its own: `ssmkernels.nn.mamba_step` composes the public ops instead.
"""

from torch import Tensor

from ssmkernels import backends
from ssmkernels.ops.in_place import InPlaceOp, deciding_tensor
from ssmkernels.ops.mamba_token.problem import Problem, allocate, check

_OP = InPlaceOp("Mamba.step", Problem, check, allocate, states=2, dense=Problem._fields[3:])


def decode_token(problem: Problem) -> Tensor | None:
    """The output, with both states moved on in place. None, and no change, if no kernel serves the call."""
    deciding = deciding_tensor(problem.conv_state, deciding_tensor(problem.ssm_state, problem.token))
    backend = backends.choose("Mamba.step", deciding)
    return None if backend == "reference" else _OP.run(problem, backend, _OP.check(problem))
