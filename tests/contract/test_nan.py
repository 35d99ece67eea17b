"""Guarantee 3: NaN in gives NaN out, in that batch row only."""

import pytest
import torch

from tests.contract.cases import main_cases, over
from tests.contract.running import differentiate, is_differentiable, random_gradient, run
from tests.contract.tolerance import Expectation

ROW = 1
# Not packed, so that everything after the NaN depends on it.
CASES = main_cases(packed=False) + main_cases(packed=False, precision="bfloat16")


def with_nan(tensor, axes):
    """One NaN in the middle of the tensor, in ROW if it has rows."""
    index = tuple(
        ROW if axis == "batch" else size // 2 for axis, size in zip(axes, tensor.shape, strict=True)
    )
    tensor = tensor.clone()
    tensor[index] = torch.nan
    return tensor


def assert_other_rows_unchanged(case, results, clean):
    for name, result in results.items():
        if (dim := case.dim(name, "batch")) is not None:
            assert torch.equal(result.select(dim, 1 - ROW), clean[name].select(dim, 1 - ROW)), name


@pytest.mark.parametrize(
    ("case", "name"),
    [(case, name) for case in CASES for name, tensor in case.draw().items() if is_differentiable(tensor)],
    ids=str,
)
def test_nan_in_an_argument(case, name, backend):
    drawn = case.draw()
    drawn[name] = with_nan(drawn[name], case.axes(name))
    if name in case.op.positive:
        with pytest.raises(ValueError, match=f"^{name} .*nan"):
            case.bind()(**drawn)
        return
    results = differentiate(case.bind(), case.inputs(backend, drawn))
    reached = Expectation(case, drawn).exact["out"].isnan()
    assert reached.any()
    assert results["out"].cpu()[reached].isnan().all()
    if "batch" in case.axes(name):
        assert_other_rows_unchanged(case, results, run(case, backend))


@over(CASES)
def test_nan_in_the_incoming_gradient(case, backend):
    results = differentiate(
        case.bind(),
        case.inputs(backend),
        lambda name, out: with_nan(random_gradient(name, out), case.axes(name)),
    )
    assert results[f"d_{case.main_input}"].isnan().any()
    assert_other_rows_unchanged(case, results, run(case, backend))
