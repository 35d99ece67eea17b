import numpy as np
import pandas as pd
import pytest
import torch

from ssmkernels.forecasting.scaler import Scaler

WAVE = np.sin(2 * np.pi * np.arange(96) / 24)


@pytest.mark.parametrize(("level", "amplitude"), [(0, 1), (0, 1e-8), (1e9, 1), (0, 1e30)])
def test_a_wave_of_any_size_keeps_its_shape_and_comes_back(level, amplitude):
    frame = pd.DataFrame({"a": level + amplitude * WAVE})
    scaler = Scaler.fit(frame)
    values = scaler.transform(frame)
    np.testing.assert_allclose(values[:, 0], np.sqrt(2) * WAVE, atol=1e-6)
    np.testing.assert_allclose((scaler.inverse(values)[:, 0] - level) / amplitude, WAVE, atol=1e-6)


@pytest.mark.parametrize("level", [5, 0.1, 0])
def test_a_constant_column_is_only_shifted(level):
    scaler = Scaler.fit(pd.DataFrame({"a": [level] * 97}, dtype=float))
    assert scaler.scale == [1]
    assert scaler.inverse(torch.zeros(1)).item() == pytest.approx(level)


def test_columns_are_matched_by_name():
    frame = pd.DataFrame({"a": WAVE, "b": 1000 + WAVE**2})
    scaler = Scaler.fit(frame)
    assert torch.equal(scaler.transform(frame[["b", "a"]]), scaler.transform(frame))
    with pytest.raises(ValueError, match="lacks the columns 'b'"):
        scaler.transform(frame[["a"]])


def test_a_column_without_training_values_is_named():
    with pytest.raises(ValueError, match="'b' is blank in all 96 training rows"):
        Scaler.fit(pd.DataFrame({"a": WAVE, "b": np.nan}))


def test_a_value_whose_error_would_overflow_is_named():
    with pytest.raises(ValueError, match=r"'a' holds 1e\+30"):
        Scaler.fit(pd.DataFrame({"a": WAVE})).transform(pd.DataFrame({"a": [0, 1e30]}))
