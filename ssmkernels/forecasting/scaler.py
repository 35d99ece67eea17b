"""Standardising each column by statistics of the training rows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor


@dataclass(frozen=True)
class Scaler:
    """Maps each of `columns` to (value - mean) / scale and back.

    It works in float64, where a level of 1e9 still leaves digits for changes of 1.
    """

    columns: list[str]
    mean: list[float]
    scale: list[float]

    def __post_init__(self) -> None:
        for name, mean, scale in zip(self.columns, self.mean, self.scale, strict=True):
            if not (np.isfinite(mean) and 0 < scale < np.inf):
                raise ValueError(
                    f"column {name!r} has mean {mean} and scale {scale}, which cannot standardise it"
                )

    @classmethod
    def fit(cls, training_rows: pd.DataFrame) -> "Scaler":
        """The mean and population deviation of each column. A constant column gets the scale 1."""
        for name, count in training_rows.count().items():
            if count == 0:
                raise ValueError(f"column {name!r} is blank in all {len(training_rows)} training rows")
        # A constant's computed deviation is rounding noise, not always zero.
        varies = training_rows.max() > training_rows.min()
        scale = training_rows.std(ddof=0).where(varies, 1.0)
        return cls(list(training_rows.columns), training_rows.mean().tolist(), scale.tolist())

    def transform(self, frame: pd.DataFrame) -> Tensor:
        """The columns, matched by name and standardised: float32 (rows, columns), with blanks still NaN."""
        if missing := [name for name in self.columns if name not in frame]:
            raise ValueError(f"the table lacks the columns {', '.join(map(repr, missing))}")
        standardised = (frame[self.columns].to_numpy(np.float64) - self.mean) / self.scale
        values = torch.from_numpy(standardised).float().contiguous()
        # Losses square these values.
        if len(overflows := values.square().isinf().nonzero()):
            row, column = overflows[0].tolist()
            name = self.columns[column]
            raise ValueError(
                f"column {name!r} holds {frame[name].iloc[row]}, too far from its training rows for float32"
            )
        return values

    def inverse(self, values: Tensor) -> Tensor:
        """Standardised `values` (..., columns) in the table's units, in float64."""
        values = values.double()
        return values * values.new_tensor(self.scale) + values.new_tensor(self.mean)
