"""Forecasters simple enough to reason about, with TimeSSM's interface, and series to give them."""

from types import SimpleNamespace

import numpy as np
import torch

SPREAD = np.linspace(-1, 1, 9)


class StandIn:
    """Applies `rule(context, n, w)`, which gives (n, 9), to one row at a time, and records its calls."""

    def __init__(self, rule, lookback=32):
        self.rule = rule
        self.config = SimpleNamespace(lookback=lookback)
        self.shapes = []
        self.rows = []

    def forecast(self, x, n, w=1.0, lengths=None):
        assert x.isfinite().all() and x.shape[1] <= self.config.lookback
        lengths = [x.shape[1]] * len(x) if lengths is None else lengths.tolist()
        rows = [row[-length:] for row, length in zip(x.numpy().copy(), lengths, strict=True)]
        knobs = np.broadcast_to(np.asarray(w), len(x)).tolist()
        self.shapes.append((*x.shape, n))
        self.rows += zip(rows, knobs, strict=True)
        fans = [self.rule(row, n, knob) for row, knob in zip(rows, knobs, strict=True)]
        return SimpleNamespace(quantiles=torch.from_numpy(np.stack(fans)))


def lopsided(context, n, w):
    """Reads every point, its place and the knob, and treats a series and its negative differently."""
    ahead = np.arange(1, n + 1)[:, None]
    level = np.average(context, weights=np.arange(1, len(context) + 1))
    path = level + (context[-1] - level) * 0.8 ** (ahead * w) + 0.1 * (context.max() - level)
    return path + context.std() * np.sqrt(ahead * w) * np.expm1(SPREAD) / 4


def repeats_a_season(tokens):
    """Right only about a period of `tokens` / w tokens."""

    def rule(context, n, w):
        season = context[-max(1, round(tokens / w)) :]
        return np.resize(season, n)[:, None] + 0.05 * context.std() * SPREAD

    return rule


def continues_a_line(context, n, w):
    """Nine equal levels, on the line through the last two points."""
    slope = context[-1] - context[-2] if len(context) > 1 else 0
    return np.tile(context[-1] + slope * np.arange(1.0, n + 1)[:, None], 9)


def wave(length, period, noise=0.0, seed=0):
    random = np.random.default_rng(seed)
    return np.sin(2 * np.pi * (np.arange(length) / period + random.random())) + random.normal(
        0, noise, length
    )


def awkward_series():
    """Every length from nothing to beyond all reach, with gaps at the start, inside and at the end."""
    lengths = [0, 1, 3, 7, 8, 13, 21, 30, 47, 64, 90, 150, 260, 420, 1700, 300, 200, 120]
    series = [3 ** (i % 4) * wave(length, 9 + 4 * i, 0.5, seed=i) + i for i, length in enumerate(lengths)]
    series[9][:20] = np.nan
    series[10][[40, 41, 42, 70]] = np.nan
    series[11][-3:] = np.nan
    series[12][:-30:3] = np.nan
    series[13][-60] = np.inf
    series[15][-40:] = np.nan
    series[16][::2] = np.nan
    series[17][:] = np.nan
    return [*series, np.full(80, 0.1), np.r_[np.zeros(70), wave(15, 5)]]
