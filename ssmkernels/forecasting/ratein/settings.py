"""RateIN's settings, and the route that they give each rate."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ssmkernels.forecasting.ratein.frequency import knob_for
from ssmkernels.forecasting.ratein.resampling import Route
from ssmkernels.models.settings import Settings
from ssmkernels.models.timessm import LEVELS

RATES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)


@dataclass(frozen=True)
class RateSettings(Settings):
    """docs/ratein.md describes each field."""

    mode: Literal["fixed", "knob", "backtest", "delta", "mix"] = "fixed"
    rate: float = 1
    rates: tuple[float, ...] = RATES
    pool: bool = False
    windows: int = 2
    min_bt: int = 16
    delta_max_k: float | None = None
    season: float | None = None
    flip: bool = False
    gamma: tuple[float, ...] | None = None
    batch_tokens: int = 16384

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, np.ndarray | np.generic | range):
                object.__setattr__(self, name, np.asarray(value).tolist())
            elif isinstance(value, list | tuple):
                items = [item.item() if isinstance(item, np.generic) else item for item in value]
                object.__setattr__(self, name, tuple(items))
        super().__post_init__()
        self.require_at_least(1, "windows", "min_bt", "batch_tokens")
        if self.backtests:
            self.require("rate", self.rate == 1, f"1, since mode {self.mode!r} chooses among `rates`")
        else:
            self.require("pool", not self.pool, f"False, since mode {self.mode!r} runs no backtest")
        if self.delta_max_k is not None:
            self.require("delta_max_k", self.mode == "delta", "None, since only mode 'delta' reads it")
            self.require_at_least(1, "delta_max_k")
        if self.season is not None:
            self.require("season", self.season > 0, "a positive number of steps")
            self.require(
                "season",
                self.mode not in ("knob", "delta"),
                f"None, since the frequency rule and mode {self.mode!r} would both set the knob",
            )
        if self.gamma is not None:
            self.require(
                "gamma",
                len(self.gamma) == len(LEVELS) and min(self.gamma) > 0,
                f"{len(LEVELS)} positive factors, one for each level",
            )
        self.require("rates", 1 in self.rates, "1 among them, since the backtest compares the others with it")
        self.require("rates", len(set(self.rates)) == len(self.rates), "no rate twice")
        self.route(self.rate, "rate")
        for rate in self.rates:
            self.route(rate, "one of rates")

    @property
    def backtests(self) -> bool:
        return self.mode not in ("fixed", "knob")

    def route(self, rate: float, name: str = "a chosen rate") -> Route:
        """How to forecast at `rate`. An error calls the rate `name`."""
        if not 1e-6 <= rate <= 1e6:
            raise ValueError(f"{name} is {rate!r}; expected a number from 1e-6 to 1e6")
        if self.mode in ("knob", "delta") and rate <= (self.delta_max_k or math.inf):
            return Route(w=1 / rate)
        factor = max(rate, 1 / rate)
        if not math.isclose(factor, round(factor), rel_tol=1e-6):
            raise ValueError(f"{name} is {rate!r}; expected 1, 2, 3, ... or 1/2, 1/3, ... to resample by")
        w = 1.0 if self.season is None else knob_for(self.season / rate)
        return Route(w, block=round(factor)) if rate >= 1 else Route(w, split=round(factor))
