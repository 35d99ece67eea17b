import pytest
import torch

from ssmkernels.nn.dropout import Dropout


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_elements_are_dropped_independently_at_the_rate(rate):
    out = Dropout(rate)(torch.ones(100_003, 4))
    dropped = (out == 0).double()
    five_sigma = 5 * (rate * (1 - rate) / len(out)) ** 0.5
    # The four columns are the four parts of one draw.
    assert (dropped.mean(0) - rate).abs().max() < five_sigma
    assert (torch.corrcoef(dropped.T) - torch.eye(4)).abs().max() < 5 / len(out) ** 0.5
    assert out[out != 0].unique().tolist() == pytest.approx([1 / (1 - rate)], rel=1e-4)


def test_the_gradient_has_the_same_mask_and_the_seed_repeats_it():
    x = torch.ones(7, 9, requires_grad=True)
    torch.manual_seed(1)
    out = Dropout(0.3)(x)
    out.sum().backward()
    torch.manual_seed(1)
    assert torch.equal(x.grad, out)
    assert torch.equal(Dropout(0.3)(x), out)
    assert not torch.equal(Dropout(0.3)(x), out)


def test_evaluation_and_the_extreme_rates():
    x = torch.randn(5, 3)
    assert torch.equal(Dropout(0.5).eval()(x), x)
    assert torch.equal(Dropout(0.0)(x), x)
    assert not Dropout(1.0)(x).any()
