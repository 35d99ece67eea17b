"""`python -m bench.ratein`: the time that RateIN spends outside the model, on ragged series with gaps."""

import argparse
import time
from typing import Any

import numpy as np
import torch

from ssmkernels.forecasting.ratein import RateIN
from ssmkernels.models import TimeSSM, TimeSSMConfig
from ssmkernels.models.recipes import FAMILIES


class TimedTimeSSM(TimeSSM):
    """Adds up the time and the rows of its own calls, on a CPU."""

    seconds = 0.0
    calls = rows = 0

    def forecast(self, x: torch.Tensor, n: int, w: Any = 1.0, lengths: torch.Tensor | None = None) -> Any:
        start = time.perf_counter()
        result = super().forecast(x, n, w, lengths)
        self.seconds += time.perf_counter() - start
        self.calls += 1
        self.rows += len(x)
        return result


def ragged_series(count: int) -> list[np.ndarray]:
    """Noisy daily cycles of 30 to 10,000 hours. One in five lacks a hundredth of its points."""
    random = np.random.default_rng(0)
    series = []
    for index, length in enumerate(np.geomspace(30, 10_000, count)[random.permutation(count)].astype(int)):
        values = np.sin(np.arange(length) * 2 * np.pi / 24) + random.normal(0, 0.3, length)
        series.append(np.where((random.random(length) < 0.01) & (index % 5 == 0), np.nan, values))
    return series


def main() -> None:
    presets = FAMILIES["timessm"].presets
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, default=2000)
    parser.add_argument("--preset", choices=presets, default="default")
    arguments = parser.parse_args()
    series = ragged_series(arguments.series)
    preset = presets[arguments.preset]
    config = TimeSSMConfig(lookback=preset.lookback, **preset.settings)
    RateIN().forecast(TimeSSM(config), series[:2], 48)  # Loads the kernels.
    for name, ratein in {"one pass": RateIN(), "released": RateIN.released(24)}.items():
        model = TimedTimeSSM(config)
        start = time.perf_counter()
        ratein.forecast(model, series, 48)
        outside = time.perf_counter() - start - model.seconds
        print(
            f"{name}: {model.rows / len(series):.1f} forecasts a series in {model.calls} calls, "
            f"{model.seconds:.2f} s in the model and {outside:.2f} s outside it"
        )


if __name__ == "__main__":
    main()
