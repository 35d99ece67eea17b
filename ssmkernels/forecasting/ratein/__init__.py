"""RateIN, Yvann Vincent's inference layer for TimeSSM: it has no weights, and picks the rates to forecast at.

At rate k, one step of the model covers k steps of the data.
"""

from ssmkernels.forecasting.ratein.calibration import fit_gamma
from ssmkernels.forecasting.ratein.choice import Choice
from ssmkernels.forecasting.ratein.frequency import season_of
from ssmkernels.forecasting.ratein.layer import RateForecast, RateIN

__all__ = ["Choice", "RateForecast", "RateIN", "fit_gamma", "season_of"]
