import dataclasses
import math

import pytest

from ssmkernels.models.recipes import configure

SIZES = {"lookback": 96, "horizon": 24, "variates": 3}


def test_presets():
    config, recipe = configure("decompssm", **SIZES)
    assert (config.width, recipe.learning_rate) == (128, 1e-3)
    config, recipe = configure("decompssm", "authors", **SIZES)
    assert (config.width, recipe.epochs, recipe.patience, recipe.batch_size) == (512, 10, 3, 32)
    assert [recipe.learning_rate_in(epoch) for epoch in (1, 2, 3, 4)] == [1e-4, 1e-4, 5e-5, 2.5e-5]


def test_settings_replace_fields_of_the_configuration_and_the_recipe():
    config, recipe = configure("decompssm", "authors", width=64, trend_steps=[0.1, 1], epochs=2, **SIZES)
    assert (config.width, config.trend_steps, config.predictor_input) == (64, (0.1, 1), "mean")
    assert (recipe.epochs, recipe.learning_rate) == (2, 1e-4)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.width = 32


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("width", 0),
        ("width", 16.0),
        ("width", True),
        ("horizon", 0),
        ("dropout", 1),
        ("use_gcrm", "false"),
        ("mixer", "lstm"),
        ("trend_steps", 0.1),
        ("trend_steps", (0.1, 0.01)),
        ("trend_steps", (1e-5, 0.01)),
        ("seasonal_direction", "backward"),
        ("auxiliary_weight", -1),
        ("learning_rate", math.inf),
        ("learning_rate", 0),
        ("batch_size", 0),
        ("loss", "huber"),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} is .*; expected"):
        configure("decompssm", **{**SIZES, name: value})


@pytest.mark.parametrize(("mixer", "width", "multiple"), [("attention", 20, 8), ("mamba2", 48, 32)])
def test_a_mixer_with_heads_needs_a_width_that_they_divide(mixer, width, multiple):
    with pytest.raises(ValueError, match=f"width is {width}; expected a multiple of {multiple} for {mixer}"):
        configure("decompssm", mixer=mixer, width=width, **SIZES)


def test_timessms_published_preset_warms_up_and_follows_a_cosine():
    config, recipe = configure("timessm", "published", horizon=24, variates=3, epochs=3)
    assert (config.lookback, recipe.beta2, recipe.weight_decay, recipe.gradient_clip) == (1024, 0.95, 0.02, 1)
    assert (recipe.rates, recipe.rate_probability) == ((0.25, 0.5, 1, 2, 4), 0.5)
    rates = [recipe.learning_rate_in(*moment) for moment in [(1, 0), (1, 0.5), (2, 0), (3, 0), (3, 1)]]
    assert rates == pytest.approx([3e-6, 1.515e-4, 3e-4, 1.505e-4, 1e-6])


@pytest.mark.parametrize(
    "settings",
    [
        {"width": 9, "heads": 2},
        {"d_conv": -1},
        {"steps": (0.1, 0.01)},
        {"loss": "mse"},
        {"rates": ()},
        {"rates": (1, 0)},
        {"rates": (1, "2")},
        {"rates": 2},
        {"crop_probability": 1.5},
        {"warmup": 1},
        {"epoch_samples": -1},
    ],
    ids=str,
)
def test_a_bad_value_of_timessm_is_named(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))} is .*; expected"):
        configure("timessm", **settings)


def test_dtmambas_preset():
    config, recipe = configure("dtmamba", **SIZES)
    assert (config.first_width, config.second_width, config.state, config.dropout) == (256, 128, 256, 0.05)
    assert (recipe.learning_rate, recipe.batch_size, recipe.loss) == (1e-3, 32, "mse")


@pytest.mark.parametrize(
    "settings",
    [
        {"first_width": 0},
        {"convolution_width": 0},
        {"expand": 1.5},
        {"lookback": 1},
        {"dropout": 1},
        {"variance_epsilon": -1},
        {"transpose_twin": True, "use_twin": False},
    ],
    ids=str,
)
def test_a_bad_value_of_dtmamba_is_named(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))} is .*; expected"):
        configure("dtmamba", **{**SIZES, **settings})
