"""The rule itself: results that are a little wrong must fail it."""

import pytest
import torch

from tests.contract.cases import main_cases, over
from tests.contract.running import run
from tests.contract.tolerance import expect, float32_bound


@pytest.mark.parametrize("fault", ["scaled", "one_nan", "dtype"])
@over(main_cases() + main_cases(precision="float16"))
def test_a_fault_in_any_result_is_caught(case, fault, reference_backend):
    results = run(case, reference_backend)
    expect(case).check(results)
    for name, result in results.items():
        excess = (
            2 * float32_bound(name) if case.precision == "float32" else 4 * torch.finfo(torch.float16).eps
        )
        spoiled = {
            "scaled": result * (1 + excess),
            "one_nan": result.flatten().index_fill(0, torch.tensor(0), torch.nan).view(result.shape),
            "dtype": result.cdouble(),
        }
        with pytest.raises(AssertionError, match=f"^{name}"):
            expect(case).check(results | {name: spoiled[fault]})
