"""Write a small table to train on: half a year of hourly readings from an imaginary building."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

HOURS = 180 * 24


def make_table() -> pd.DataFrame:
    random = np.random.default_rng(0)
    dates = pd.date_range("2024-01-01", periods=HOURS, freq="h", name="date")
    daylight = -np.cos(2 * np.pi * dates.hour.to_numpy() / 24)
    weather = pd.Series(random.normal(0, 25, HOURS)).ewm(halflife=48, adjust=False).mean().to_numpy()
    temperature = 12 + 5 * daylight + 0.5 * weather
    occupancy = 80 * np.maximum(daylight, 0) * np.where(dates.day_of_week < 5, 1, 0.6)
    columns = {
        "temperature": temperature + random.normal(0, 0.5, HOURS),
        "humidity": 85 - 2 * temperature + random.normal(0, 2, HOURS),
        "occupancy": random.poisson(occupancy + 2),
        "power": 60 + 0.6 * occupancy - temperature + random.normal(0, 3, HOURS),
    }
    return pd.DataFrame(columns, index=dates).round(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the CSV file to write")
    path = parser.parse_args().path
    path.parent.mkdir(parents=True, exist_ok=True)
    make_table().to_csv(path)


if __name__ == "__main__":
    main()
