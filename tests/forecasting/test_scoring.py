import math
from pathlib import Path

import numpy as np
import pytest
import torch

from ssmkernels.forecasting.scaler import Scaler
from ssmkernels.forecasting.scoring import score
from ssmkernels.forecasting.splits import split_rows
from ssmkernels.forecasting.tables import read_table
from ssmkernels.forecasting.windows import Panel, Windows

BENCHMARKS = Path(__file__).parents[3] / "shared" / "data" / "long-horizon"


def window_mean(history):
    return history.mean(1, keepdim=True)


@pytest.mark.parametrize("batch_size", [1, 32, 64])
def test_every_window_counts_once_and_blanks_not_at_all(accelerator, batch_size):
    series = torch.randn(38, 2)
    series[-1, 0] = 1000  # Only the 33rd window has this target.
    series[-2, 1] = math.nan
    scores = score(window_mean, Windows(Panel([series]), [range(38)], 4, 2), batch_size, accelerator)

    rows = series.double().numpy()
    errors = np.array([rows[t : t + 2] - rows[t - 4 : t].mean(0) for t in range(4, 37)])
    naive_errors = np.array([rows[t : t + 2] - rows[t - 1] for t in range(4, 37)])
    assert scores.windows == 33
    assert (scores.mse, scores.naive_mse) == pytest.approx(
        (np.nanmean(errors**2), np.nanmean(naive_errors**2))
    )
    assert (scores.mae, scores.naive_mae) == pytest.approx(
        (np.nanmean(abs(errors)), np.nanmean(abs(naive_errors)))
    )


@pytest.mark.skipif(not BENCHMARKS.is_dir(), reason="the public benchmark tables are not beside the checkout")
@pytest.mark.parametrize(
    ("name", "split", "horizon", "naive_mse"),
    [
        ("weather", "0.7,0.1,0.2", 96, 0.2591),
        ("ETTh1", "8640,11520,14400", 96, 1.2944),
        ("exchange_rate", "0.7,0.1,0.2", 96, 0.0811),
        ("national_illness", "0.7,0.1,0.2", 24, 6.2133),
    ],
)
def test_naive_error_on_public_benchmarks(accelerator, name, split, horizon, naive_mse):
    frame = read_table(BENCHMARKS / f"{name}.csv.gz").frame
    training, _, test = split_rows(split, len(frame), 96, horizon)
    panel = Panel([Scaler.fit(frame.iloc[: training.stop]).transform(frame)])
    scores = score(window_mean, Windows(panel, [test], 96, horizon), 128, accelerator)
    assert round(scores.naive_mse, 4) == naive_mse
