import collections

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ssmkernels.models import TimeSSM
from ssmkernels.models.recipes import configure
from ssmkernels.models.timessm_objective import QuantileObjective

SMALL = {"lookback": 16, "horizon": 3, "width": 4, "blocks": 1, "state": 2, "heads": 1, "head_width": 4}
VARIED = {"rates": (0.25, 4), "rate_probability": 0.5, "crop_probability": 0.5}


def make_objective(**settings):
    torch.manual_seed(0)
    config, recipe = configure("timessm", **SMALL, **settings)
    return QuantileObjective(TimeSSM(config), recipe)


def make_batch(size=2):
    windows = torch.randn(size, 19, 2)
    return windows[:, :16], windows[:, 16:], torch.ones(size, 3, 2, dtype=torch.bool)


def calls_of(objective, batch, count):
    """The arguments x, w and lengths of `count` forecasts, which are not run again."""
    calls, forecast = [], objective.model.forecast(batch[0].mT.flatten(0, 1), 3)
    objective.model.forecast = lambda x, _, w, lengths: calls.append((x, w, lengths)) or forecast
    for _ in range(count):
        objective(*batch)
    return calls


def shares(values):
    return {value: count / len(values) for value, count in collections.Counter(values).items()}


def test_each_variate_is_a_sample():
    objective, (history, target, valid) = make_objective(), make_batch()
    losses = [objective.model.forecast(history[..., v], 3).loss(target[..., v]) for v in range(2)]
    torch.testing.assert_close(objective(history, target, valid), sum(losses) / 2)


def test_a_batch_draws_one_rate_and_one_length():
    calls = calls_of(make_objective(**VARIED), make_batch(), 600)
    assert shares([w.item() for _, w, _ in calls]) == pytest.approx({0.25: 0.25, 1: 0.5, 4: 0.25}, abs=0.07)
    expected = {**dict.fromkeys([2, 3, 4, 6, 8, 10, 12], 1 / 16), 16: 9 / 16}
    assert shares([lengths.unique().item() for *_, lengths in calls]) == pytest.approx(expected, abs=0.07)


def test_samples_draw_their_own_rates_and_noise():
    objective, batch = make_objective(**VARIED, rate_per_sample=True, noise_probability=0.1), make_batch(500)
    ((x, w, _),) = calls_of(objective, batch, 1)
    assert shares(w.tolist()) == pytest.approx({0.25: 0.25, 1: 0.5, 4: 0.25}, abs=0.06)
    noise = x - batch[0].mT.flatten(0, 1)
    assert noise.any(1).float().mean().item() == pytest.approx(0.1, abs=0.04)
    assert noise[noise.any(1)].std().item() == pytest.approx(0.01, rel=0.15)


@pytest.mark.parametrize("record", ["replay", "compile"])
def test_a_recorded_step_draws_afresh_and_gives_the_eager_gradients(record):
    """Like a CUDA graph, a trace repeats its operators without Python, and refuses to read a tensor."""
    objective, batch = make_objective(**VARIED, rate_per_sample=record == "compile"), make_batch()

    def step(loss_of):
        loss = loss_of(*batch)
        return loss, torch.autograd.grad(loss, list(objective.parameters()))

    compiled = torch.compile(objective, fullgraph=True, backend="aot_eager")
    recorded = make_fx(lambda: step(objective))() if record == "replay" else lambda: step(compiled)
    losses = set()
    for seed in range(8):
        torch.manual_seed(seed)
        actual = recorded()
        torch.manual_seed(seed)
        torch.testing.assert_close(actual, step(objective), rtol=1e-4, atol=1e-5)
        losses.add(actual[0].item())
    assert len(losses) > 3
