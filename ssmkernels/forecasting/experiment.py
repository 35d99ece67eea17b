"""One run of `ssmkernels train`: from a table's file to test scores and a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from ssmkernels.forecasting.accelerators import make_accelerator
from ssmkernels.forecasting.checkpoints import Checkpoint, prepare_folder, save_checkpoint
from ssmkernels.forecasting.scaler import Scaler
from ssmkernels.forecasting.scoring import Scores
from ssmkernels.forecasting.splits import Split, split_rows
from ssmkernels.forecasting.tables import Table, read_table
from ssmkernels.forecasting.training import evaluate, fit
from ssmkernels.forecasting.windows import Panel, Windows
from ssmkernels.models.recipes import FAMILIES, configure


@dataclass(frozen=True)
class Experiment:
    """The arguments of `ssmkernels train`, whose help describes them."""

    data: Path
    model: str
    horizon: int
    out: Path
    lookback: int
    split: str
    preset: str
    settings: Mapping[str, Any]
    seed: int
    device: str
    log_with: Sequence[str]
    overwrite: bool


def run_experiment(experiment: Experiment) -> None:
    """Train, print the test scores and save the checkpoint. Every argument is checked before training."""
    table = read_table(experiment.data)
    rows, variates = table.frame.shape
    lookback, horizon = experiment.lookback, experiment.horizon
    sizes = {"lookback": lookback, "horizon": horizon, "variates": variates}
    config, recipe = configure(experiment.model, experiment.preset, **sizes, **experiment.settings)
    split = split_rows(experiment.split, rows, lookback, horizon)
    _check_targets(table, split, lookback)
    scaler = Scaler.fit(table.frame.iloc[: split.training.stop])
    values = scaler.transform(table.frame)
    accelerator = make_accelerator(experiment.device, experiment.log_with, experiment.out / "logs")
    prepare_folder(experiment.out, experiment.overwrite)

    panel = Panel([values.to(accelerator.device)])
    training, validation, test = (Windows(panel, [span], lookback, horizon) for span in split)
    # Each process draws its own dropout masks. All of them start from the first one's weights.
    torch.manual_seed(experiment.seed + accelerator.process_index)
    model = FAMILIES[experiment.model].model(config).to(accelerator.device)
    accelerator.print(f"{experiment.data}: {rows:,} rows of {variates:,} variates.", *table.notes(), sep="\n")
    accelerator.print(
        f"Training {experiment.model} ({experiment.preset}) on {accelerator.device}, with {len(training):,} "
        f"windows for training, {len(validation):,} for validation and {len(test):,} for the test.",
        flush=True,
    )

    accelerator.init_trackers("ssmkernels", _as_hyperparameters({**asdict(config), **asdict(recipe)}))
    result = fit(model, training, validation, recipe, accelerator, experiment.seed)
    scores = evaluate(model, test, recipe, accelerator)
    accelerator.log({f"test_{name}": value for name, value in asdict(scores).items()}, step=result.best_epoch)
    accelerator.print(
        f"Best epoch: {result.best_epoch}, with validation MSE {min(result.validation_mse):.4f}."
    )
    _print_scores(accelerator, experiment.model, scores)

    record = {
        "preset": experiment.preset,
        "recipe": asdict(recipe),
        "seed": experiment.seed,
        "split": [span.stop for span in split],
        **asdict(result),
        "test": asdict(scores),
    }
    if accelerator.is_main_process:
        time_column = str(table.frame.index.name)
        save_checkpoint(Checkpoint(experiment.model, model, scaler, time_column, record), experiment.out)
        print(f"Saved the checkpoint in {experiment.out}")
    accelerator.end_training()


def _check_targets(table: Table, split: Split, lookback: int) -> None:
    for name, span in split._asdict().items():
        if table.frame.iloc[max(span.start, lookback) : span.stop].isna().to_numpy().all():
            raise ValueError(f"every value to forecast in the {name} rows is blank; change --split")


def _as_hyperparameters(settings: Mapping[str, Any]) -> dict[str, Any]:
    """TensorBoard takes only numbers and text."""
    return {name: str(value) if isinstance(value, tuple) else value for name, value in settings.items()}


def _print_scores(accelerator: Accelerator, model_name: str, scores: Scores) -> None:
    accelerator.print(
        f"\nTest errors over {scores.windows:,} windows, in standardised units:",
        f"{'':12} {'MSE':>8} {'MAE':>8}",
        f"{model_name:12} {scores.mse:8.4f} {scores.mae:8.4f}",
        f"{'naive':12} {scores.naive_mse:8.4f} {scores.naive_mae:8.4f}\n",
        sep="\n",
    )
    if scores.mse >= scores.naive_mse:
        accelerator.print("The model did not beat the naive forecast, which repeats the last value.")
