"""RateIN as its description reads: one series, one window and one rate at a time, in NumPy alone."""

import math

import numpy as np

LEVELS = np.arange(1, 10) / 10


def context_at(past, k, lookback):
    if k >= 1:
        past = past[-lookback * k :]
        return past[len(past) % k :].reshape(-1, k).mean(1)
    m = round(1 / k)
    past = past[-(lookback // m) :]
    if len(past) < 2:
        return np.repeat(past, m)
    extended = np.r_[2 * past[0] - past[1], past, 2 * past[-1] - past[-2]]
    return np.interp(np.arange(len(past) * m), np.arange(-1, len(past) + 1) * m + (m - 1) / 2, extended)


def forecast_at(model, past, h, k, settings, final):
    """(h, 9), or None with no context."""
    w = 1.0 if settings.season is None else np.clip(24 * k / settings.season, 1 / 64, 8)
    if settings.mode in ("knob", "delta") and (settings.delta_max_k is None or k <= settings.delta_max_k):
        w, k = 1 / k, 1
    context = context_at(past, k, model.config.lookback)
    known = np.flatnonzero(~np.isnan(context))
    if not len(known):
        return None
    context = np.interp(np.arange(len(context)), known, context[known])

    n = math.ceil(h / k) if k >= 1 else h * round(1 / k)
    fan = model.rule(context, n, w)
    if final and settings.flip:
        fan = (fan - model.rule(-context, n, w)[:, ::-1]) / 2
    if final and settings.gamma:
        fan = np.sort(fan[:, 4:5] + np.array(settings.gamma) * (fan - fan[:, 4:5]))
    if np.ptp(context) == 0:
        fan = np.full((n, 9), context[0])
    if k < 1:
        return fan.reshape(h, -1, 9).mean(1)
    return np.stack([np.interp(np.arange(h), np.arange(n) * k + (k - 1) / 2, level) for level in fan.T], 1)


def window_losses(model, past, h, settings):
    """{k: {start of window: loss}}"""
    m = len(past)
    h_b = min(h, m - 4)
    losses = {k: {} for k in settings.rates}
    if h_b < settings.min_bt:
        return losses
    for j in range(1, min(settings.windows, (m - 4) // h_b) + 1):
        start = m - j * h_b
        target = past[start : start + h_b]
        for k in settings.rates if np.isfinite(target).all() else ():
            fan = forecast_at(model, past[:start], h_b, k, settings, final=False)
            if fan is not None:
                error = target[:, None] - fan
                losses[k][start] = np.maximum(LEVELS * error, (LEVELS - 1) * error).mean()
    return losses


def ratios_of(model, series, h, settings):
    base = [window_losses(model, past, h, settings) for past in series]
    base = [losses for losses in base if sum(losses[1].values()) > 0]
    ratios = {}
    for k in settings.rates:
        pairs = [[(s[k][start], s[1][start]) for start in s[k] if start in s[1]] for s in base]
        means = np.array([np.mean(pair, 0) for pair in pairs if pair])
        if len(means) >= math.floor(2 * len(base) / 3) and len(means):
            at_k, at_1 = means.T
            ratios[k] = at_k.sum() / at_1.sum() if settings.pool else np.exp(np.log(at_k / at_1).mean())
    return ratios


def weights_of(ratios, mode):
    if mode != "mix":
        best = min(ratios, key=ratios.get)
        return {best if ratios[best] < 0.95 else 1: 1.0}
    weights = {k: r ** (-1 / 0.05) for k, r in ratios.items()}
    weights = {k: weight / sum(weights.values()) for k, weight in weights.items()}
    kept = sorted((k for k in weights if weights[k] >= 0.02), key=weights.get, reverse=True)[:4]
    return {k: weights[k] / sum(weights[other] for other in kept) for k in kept}


def ratein(model, series, h, settings):
    """The fans, the weights and the ratios."""
    series = [np.where(np.isfinite(past), past, np.nan) for past in series]
    fixed = settings.mode in ("fixed", "knob")
    ratios = {} if fixed else ratios_of(model, series, h, settings)
    weights = {settings.rate: 1.0} if fixed else weights_of(ratios, settings.mode)
    results = []
    for past in series:
        rates = weights if fixed or len(past) - 4 >= settings.min_bt else {}
        fans = {k: forecast_at(model, past, h, k, settings, final=True) for k in rates}
        fans = {k: fan for k, fan in fans.items() if fan is not None}
        if fans:
            results.append(np.average(list(fans.values()), 0, [weights[k] for k in fans]))
        else:
            fan = forecast_at(model, past, h, 1, settings, final=True)
            results.append(np.full((h, 9), np.nan) if fan is None else fan)
    return np.stack(results), weights, ratios
