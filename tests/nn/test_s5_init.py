"""The S5 layer's starting values, by their statistics."""

import math

import pytest
import torch

from ssmkernels.nn import S5
from ssmkernels.nn.s5_init import BC_INITS, hippo_modes

WIDTH, STATE = 512, 64
# Over 32,768 draws a standard deviation is known to 0.4%, and the ratio of two to 0.6%.
SPREAD = 0.02
# A unit normal cut off at ±2 has a deviation of 0.8796, and s5-pytorch scales it by that once more.
SHRINKAGE = 0.8796**2


def rms(tensor):
    return float(tensor.detach().abs().square().mean().sqrt())


def normal_part_of_hippo(size):
    """HiPPO-LegS plus its rank-one term, entry by entry."""

    def entry(row, column):
        legs = -math.sqrt((2 * row + 1) * (2 * column + 1)) if row > column else -(row + 1) * (row == column)
        return legs + math.sqrt((row + 0.5) * (column + 0.5))

    return torch.tensor([[entry(row, column) for column in range(size)] for row in range(size)])


@pytest.fixture
def upstream():
    return pytest.importorskip("s5", reason="needs s5-pytorch")


@pytest.mark.parametrize("block_count", [1, 4, 16])
def test_modes_diagonalise_the_normal_part_of_hippo(block_count):
    values, vectors = hippo_modes(16, block_count)
    blocks = torch.block_diag(*[normal_part_of_hippo(16 // block_count)] * block_count)
    torch.testing.assert_close(vectors * values @ vectors.mH, blocks + 0j, rtol=0, atol=1e-4)
    torch.testing.assert_close(vectors.mH @ vectors, torch.eye(16) + 0j)
    assert (values.real == -0.5).all()


@pytest.mark.parametrize("block_count", [1, 4])
def test_modes_equal_the_real_packages(block_count, upstream):
    ours, theirs = (layer(4, STATE, block_count=block_count).seq.Lambda for layer in (S5, upstream.S5))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("scheme", BC_INITS)
def test_b_is_a_real_lecun_normal_matrix_in_the_modes_basis(scheme):
    B = torch.view_as_complex(S5(WIDTH, STATE, block_count=2, bcInit=scheme).seq.B.detach())
    drawn = hippo_modes(STATE, 2)[1] @ B * math.sqrt(STATE)
    assert rms(drawn.imag) < 1e-5
    assert rms(drawn.real) == pytest.approx(SHRINKAGE, rel=SPREAD)
    assert float(drawn.real.mean()) == pytest.approx(0, abs=SPREAD)
    assert float(drawn.real.abs().max()) == pytest.approx(2 * math.sqrt(SHRINKAGE), rel=0.01)


@pytest.mark.parametrize(
    ("scheme", "deviation"),
    [
        (None, SHRINKAGE / math.sqrt(WIDTH * STATE)),
        ("dense", SHRINKAGE / math.sqrt(WIDTH * STATE)),
        ("dense_columns", SHRINKAGE / math.sqrt(2 * WIDTH)),
        ("complex_normal", 0.5),
    ],
)
def test_c_has_its_schemes_spread_in_both_parts_and_directions(scheme, deviation):
    forward, backward = S5(WIDTH, STATE, bidir=True, bcInit=scheme).seq.C.detach().chunk(2, dim=1)
    parts = torch.stack([forward.real, forward.imag, backward.real, backward.imag]).flatten(1) / deviation
    # Unit variances and no correlations.
    torch.testing.assert_close(parts @ parts.T / parts.shape[1], torch.eye(4), rtol=0, atol=2 * SPREAD)


@pytest.mark.parametrize("bidir", [False, True])
@pytest.mark.parametrize("scheme", ["dense", "complex_normal"])
def test_b_and_c_spread_like_the_real_packages(scheme, bidir, upstream):
    ours, theirs = (layer(WIDTH, STATE, bidir=bidir, bcInit=scheme).seq for layer in (S5, upstream.S5))
    assert rms(ours.B) == pytest.approx(rms(theirs.B), rel=SPREAD)
    assert rms(ours.C) == pytest.approx(rms(theirs.C), rel=SPREAD)


def test_dense_columns_spreads_like_the_real_packages_draws(upstream):
    """Its constructor raises for this scheme, so compare with the draws. The change of basis keeps norms."""
    ours = S5(WIDTH, STATE, bcInit="dense_columns").seq
    B = upstream.init.init_columnwise_B((STATE, WIDTH), torch.float32)
    C = upstream.init.init_rowwise_C((WIDTH, STATE, 2), torch.float32)
    assert rms(torch.view_as_complex(ours.B)) == pytest.approx(rms(B), rel=SPREAD)
    assert rms(ours.C) == pytest.approx(rms(torch.view_as_complex(C)), rel=SPREAD)


def assert_uniform(samples, low, high):
    """Kolmogorov's test at the 0.1% level."""
    shares = ((samples.detach() - low) / (high - low)).sort().values
    assert shares[0] >= -1e-6 and shares[-1] <= 1 + 1e-6
    assert (shares - torch.linspace(0, 1, len(shares))).abs().max() < 1.95 / math.sqrt(len(shares))


def test_d_is_uniform():
    assert_uniform(S5(4096, 2).seq.D, 0, 1)


@pytest.mark.parametrize("limits", [{}, {"dt_min": 0.05, "dt_max": 2.0}], ids=["default", "given"])
def test_steps_are_uniform_in_their_logarithm(limits):
    log_step = S5(1, 1024, block_count=256, **limits).seq.log_step
    assert_uniform(log_step, math.log(limits.get("dt_min", 0.001)), math.log(limits.get("dt_max", 0.1)))


def test_a_seed_repeats_the_weights():
    def weights(seed):
        torch.manual_seed(seed)
        return S5(8).state_dict()

    torch.testing.assert_close(weights(1), weights(1), rtol=0, atol=0)
    assert not torch.equal(weights(1)["seq.B"], weights(2)["seq.B"])
