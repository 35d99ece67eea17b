import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from ssmkernels.forecasting.step import Objective, TrainingStep
from ssmkernels.forecasting.windows import Batch
from ssmkernels.models.recipes import FAMILIES, Recipe, configure
from ssmkernels.models.timessm_objective import QuantileObjective

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
MODELS = {
    "decompssm": ("decompssm", {"width": 16}),
    "decompssm on mamba": ("decompssm", {"width": 16, "mixer": "mamba"}),
    "decompssm on mamba2": ("decompssm", {"width": 32, "mixer": "mamba2"}),
    "dtmamba": ("dtmamba", {"first_width": 32, "second_width": 16}),
    "dtmamba transposed": ("dtmamba", {"first_width": 32, "second_width": 16, "transpose_twin": True}),
    "timessm": ("timessm", {"rate_probability": 0.7, "crop_probability": 0.5, "noise_probability": 0.1}),
    "timessm with many rates": ("timessm", {"rate_probability": 0.7, "rate_per_sample": True, "d_conv": 3}),
}


def configured(name, dropout=0.0):
    family, settings = MODELS[name]
    return configure(family, lookback=16, horizon=4, variates=5, state=8, dropout=dropout, **settings)


def make_model(device="cpu", dropout=0.0, name="decompssm"):
    torch.manual_seed(0)
    return FAMILIES[MODELS[name][0]].model(configured(name, dropout)[0]).to(device)


def make_batches(sizes, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    windows = [torch.randn(size, 20, 5, generator=generator).to(device) for size in sizes]
    return [Batch(w[:, :16], w[:, 16:], torch.ones_like(w[:, 16:], dtype=torch.bool)) for w in windows]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("loss", "criterion"), [("mse", F.mse_loss), ("mae", F.l1_loss)])
def test_steps_match_plain_adam_on_the_complex_parameters(device, loss, criterion):
    model = make_model(device)
    plain = copy.deepcopy(model)
    step = TrainingStep(model, Recipe(loss=loss))
    optimizer = torch.optim.Adam(plain.parameters(), foreach=False)
    for number, batch in enumerate(make_batches([8, 8, 8, 8, 8, 3, 8, 8], device)):
        rate = 1e-3 * 0.8**number
        step.set_learning_rate(rate)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        forecast, auxiliary = plain.forecast_with_auxiliary_loss(batch.history)
        expected = criterion(forecast, batch.target) + auxiliary
        expected.backward()
        optimizer.step()
        torch.testing.assert_close(step(batch), expected.detach())
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", ["decompssm", "timessm"])
def test_steps_match_plain_adamw_with_clipping(name):
    model = make_model(name=name)
    recipe = replace(configured(name)[1], beta2=0.5, weight_decay=0.5, gradient_clip=0.3, learning_rate=1e-3)
    step, plain = TrainingStep(model, recipe), copy.deepcopy(model)
    objective = QuantileObjective(plain, recipe) if name == "timessm" else Objective(plain, "mse")
    optimizer = torch.optim.AdamW(plain.parameters(), betas=(0.9, 0.5), weight_decay=0.5, foreach=False)
    for seed, batch in enumerate(make_batches([4] * 3)):
        torch.manual_seed(seed)
        optimizer.zero_grad()
        objective(*batch).backward()
        assert torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.3) > 0.3
        optimizer.step()
        torch.manual_seed(seed)
        step(batch)
    # Softmax ignores the keys' bias, so its gradient is rounding noise, which Adam magnifies.
    for (key, actual), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
        if not key.endswith("in_proj_bias"):
            torch.testing.assert_close(actual, expected)


def test_missing_targets_are_left_out_of_the_loss():
    model = make_model()
    ((history, target, _),) = make_batches([8])
    valid = torch.rand(target.shape) < 0.5
    forecast, auxiliary = model.forecast_with_auxiliary_loss(history)
    objective = Objective(model, "mse")

    loss = objective(history, target.masked_fill(~valid, 1e6), valid)
    torch.testing.assert_close(loss, F.mse_loss(forecast[valid], target[valid]) + auxiliary)
    torch.testing.assert_close(objective(history, target, torch.zeros_like(valid)), auxiliary)


@needs_cuda
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_graph_gives_the_eager_losses_and_weights_with_dropout(name, autocast):
    def train(cuda_graph):
        model = make_model("cuda", dropout=0.1, name=name)
        step = TrainingStep(model, configured(name)[1], cuda_graph=cuda_graph)
        losses = []
        for batch in make_batches([8, 3, 8, 8, 8, 8, 3, 8, 8], "cuda"):
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                losses.append(step(batch))
        return losses, model.state_dict()

    torch.testing.assert_close(train(cuda_graph=True), train(cuda_graph=False))


@needs_cuda
@pytest.mark.parametrize("name", MODELS)
def test_full_batches_replay_and_short_ones_run_eagerly_without_waiting(name):
    model = make_model("cuda", name=name)
    step = TrainingStep(model, configured(name)[1])
    full, short = make_batches([8, 3], "cuda")
    for batch in [full] * 5 + [short]:
        step(batch)
    eager_sizes = []
    step._objective.register_forward_pre_hook(lambda _, batch: eager_sizes.append(len(batch[0])))

    torch.cuda.set_sync_debug_mode("error")
    try:
        step.set_learning_rate(1e-4)
        for batch in (full, short, full):
            step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert eager_sizes == [3]
