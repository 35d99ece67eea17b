"""From the backtest's ratios to the weight of each rate."""

from dataclasses import dataclass, field

# A rate alone must beat rate 1 by this margin.
_WINNING_RATIO = 0.95
_TEMPERATURE = 0.05
_LEAST_WEIGHT = 0.02
_MOST_RATES = 4


@dataclass(frozen=True)
class Choice:
    """The rates chosen for a set of series, and the evidence."""

    weights: dict[float, float]
    """The weight of each chosen rate, largest first. They sum to 1."""
    ratios: dict[float, float] = field(default_factory=dict)
    """The loss of each rate that could be scored, over that of rate 1. Empty with no backtest."""
    backtested: int = 0
    """The number of series behind the ratios."""


def best_rate(ratios: dict[float, float]) -> dict[float, float]:
    """All the weight to the best rate if it wins clearly, and otherwise to rate 1."""
    winners = [rate for rate, ratio in ratios.items() if ratio < _WINNING_RATIO]
    return {min(winners, key=ratios.__getitem__, default=1): 1.0}


def mixed_rates(ratios: dict[float, float]) -> dict[float, float]:
    """Weights in proportion to ratio^(−1/temperature), for the few rates that matter."""
    if not ratios:
        return {1: 1.0}
    ranked = sorted(ratios, key=ratios.__getitem__)
    scores = {rate: (ratios[ranked[0]] / ratios[rate]) ** (1 / _TEMPERATURE) for rate in ranked}
    # Among more than 50 rates, even the best can fall short of the least weight.
    least = min(1, _LEAST_WEIGHT * sum(scores.values()))
    kept = [rate for rate in ranked[:_MOST_RATES] if scores[rate] >= least]
    total = sum(scores[rate] for rate in kept)
    return {rate: scores[rate] / total for rate in kept}
