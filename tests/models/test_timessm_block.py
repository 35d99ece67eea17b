"""The gated block: its ablations against their equations, its layouts, and rate equivariance."""

import pytest
import torch
import torch.nn.functional as F

from ssmkernels.models import TimeSSMConfig
from ssmkernels.models.timessm_block import GatedBlock, project_time_last
from tests.contract.tolerance import OUTPUT_BOUND
from tests.models.helpers import relative_error

EQUIVARIANT = [{}, {"selective_readout": True, "real": True}]


def make_block(**settings):
    torch.manual_seed(0)
    block = GatedBlock(TimeSSMConfig(width=4, state=5, steps=(0.01, 1), dropout=0, **settings))
    with torch.no_grad():
        for parameter in block.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return block


def equivariance_errors(block, repeats, rate, dtype, device="cpu"):
    """How far a sequence at `rate` is from itself with each element repeated, at `rate / repeats`."""
    block = block.to(device, dtype)
    hidden, u = (torch.randn(2, 13, width, dtype=dtype, device=device) for width in (4, 8))
    rate = hidden.new_tensor(rate) if isinstance(rate, list) else rate

    def run(repeats):
        states = []

        def keep_state(ssm, arguments):
            states.append(ssm.forward(*arguments, return_last_state=True)[1])

        held_u, held_hidden = (tensor.repeat_interleave(repeats, 1) for tensor in (u, hidden))
        results = {"layer output": block.ssm(held_u, rate / repeats)[:, repeats - 1 :: repeats]}
        keep_state(block.ssm, (held_u, rate / repeats))
        with block.ssm.register_forward_pre_hook(keep_state):
            # Without the residual, which would hide the branch's error.
            branch = block(held_hidden, rate / repeats) - held_hidden
        results["block output"] = branch[:, repeats - 1 :: repeats]
        results["layer state"], results["block state"] = states
        return results

    with torch.no_grad():
        original, stretched = run(1), run(repeats)
    return {name: relative_error(stretched[name], original[name].cpu()) for name in original}


@pytest.mark.parametrize("settings", EQUIVARIANT, ids=str)
@pytest.mark.parametrize(("repeats", "rate"), [(2, 1.0), (7, [0.25, 3.0]), (48, 1.0)])
def test_rate_equivariance_in_float64(settings, repeats, rate):
    errors = equivariance_errors(make_block(**settings), repeats, rate, torch.float64)
    assert max(errors.values()) < 1e-8, errors


@pytest.mark.parametrize(("repeats", "rate"), [(3, 1.0), (6, [0.25, 3.0])])
def test_rate_equivariance_in_float32(model_backend, repeats, rate):
    errors = equivariance_errors(make_block(), repeats, rate, torch.float32, model_backend.device)
    assert max(errors.values()) < OUTPUT_BOUND, errors


def test_the_depthwise_convolution_breaks_rate_equivariance():
    errors = equivariance_errors(make_block(d_conv=4), 4, 1.0, torch.float64)
    assert max(errors["layer output"], errors["layer state"]) < 1e-8
    assert min(errors["block output"], errors["block state"]) > 0.01


def test_the_ablations_follow_their_equations():
    block = make_block(d_conv=3, selective_readout=True, real=True).double()
    hidden, ssm = torch.randn(2, 9, 4, dtype=torch.float64), block.ssm
    p, z = block.in_proj(block.norm(hidden)).chunk(2, -1)
    u = F.silu(block.conv(F.pad(p.mT, (2, 0))).mT)
    a = -ssm.log_a_re.exp()
    decay, state, outputs = (0.5 * ssm.log_dt.exp()[:, None] * a).exp(), 0, []
    for sample in u.unbind(1):
        state = decay * state + (decay - 1) / a * ssm.B_re * sample[..., None]
        outputs.append((ssm.C_re * state).sum(-1) + ssm.D * sample)
    y = torch.stack(outputs, 1) * block.readout_gate(u).sigmoid()
    assert relative_error(block(hidden, 0.5), hidden + block.out_proj(y * F.silu(z))) < 1e-12


@pytest.mark.parametrize("real", [False, True])
def test_the_modes_start_as_published(real):
    ssm = GatedBlock(TimeSSMConfig(width=128, state=4, real=real)).ssm
    assert ssm.log_a_re[7].exp().tolist() == pytest.approx([1, 2, 3, 4] if real else [0.5] * 4)
    assert real or (ssm.a_im[7] / torch.pi).tolist() == pytest.approx([0, 1, 2, 3])
    assert 1e-3 <= ssm.log_dt.exp().min() < 2e-3 < 5e-2 < ssm.log_dt.exp().max() <= 1e-1
    assert ssm.C_re.var().item() == pytest.approx(0.5, rel=0.25)
    assert (ssm.B_re == 1).all() and (ssm.D == 1).all()


def test_a_gpus_layout_keeps_time_last_in_both_directions_and_changes_no_value():
    block, hidden = make_block(), torch.randn(3, 10, 4, requires_grad=True)
    real = torch.arange(10) >= torch.tensor([[0], [4], [9]])

    def results():
        out = block(hidden, 0.5, real)
        return out, torch.autograd.grad(out.square().sum(), [hidden, *block.parameters()])

    def keep_strides(_, arguments, y):
        u, _, gate = arguments
        strides.extend(tensor.stride() for tensor in (u, gate, y))
        for tensor in (u, gate, y):
            tensor.register_hook(lambda gradient: strides.append(gradient.stride()))

    expected, strides = results(), []
    block._project = lambda tokens: project_time_last(block.in_proj, tokens)
    block.ssm.register_forward_hook(keep_strides)
    torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-4)
    assert strides == [(10, 1, 30)] * 6
