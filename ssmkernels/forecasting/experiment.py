"""One run of `ssmkernels train`: from a table's file to test scores and a checkpoint."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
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
from ssmkernels.models.recipes import FAMILIES, Recipe, configure


@dataclass(frozen=True)
class Experiment:
    """The arguments of `ssmkernels train`, whose help describes them."""

    data: Path
    model: str
    horizon: int
    out: Path
    lookback: int | None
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
    sizes = {"horizon": experiment.horizon, "variates": variates}
    if experiment.lookback is not None:
        sizes["lookback"] = experiment.lookback
    config, recipe = configure(experiment.model, experiment.preset, **sizes, **experiment.settings)
    family, lookback, horizon = FAMILIES[experiment.model], config.lookback, config.horizon
    split = split_rows(experiment.split, rows, lookback, horizon)
    _check_targets(table, split, lookback)
    scaler = Scaler.fit(table.frame.iloc[: split.training.stop])
    values = scaler.transform(table.frame)
    accelerator = make_accelerator(experiment.device, experiment.log_with, experiment.out / "logs")
    prepare_folder(experiment.out, experiment.overwrite)

    series = values.to(accelerator.device).split(1 if family.univariate else variates, dim=1)
    panel = Panel(series)
    training, validation, test = (Windows(panel, [span] * len(series), lookback, horizon) for span in split)
    counts = [len(windows) // len(series) for windows in (training, validation, test)]
    # Each process draws its own dropout masks. All of them start from the first one's weights.
    torch.manual_seed(experiment.seed + accelerator.process_index)
    model = family.model(config).to(accelerator.device)
    accelerator.print(f"{experiment.data}: {rows:,} rows of {variates:,} variates.", *table.notes(), sep="\n")
    accelerator.print(
        f"Training {experiment.model} ({experiment.preset}) on {accelerator.device}, with {counts[0]:,} "
        f"windows for training, {counts[1]:,} for validation and {counts[2]:,} for the test.",
        *_limits(recipe, len(training), len(validation), family.univariate),
        sep="\n",
        flush=True,
    )

    accelerator.init_trackers("ssmkernels", _as_hyperparameters({**asdict(config), **asdict(recipe)}))
    result = fit(model, training, validation, recipe, accelerator, experiment.seed)
    scores = replace(evaluate(model, test, recipe, accelerator), windows=counts[2])
    accelerator.log({f"test_{name}": value for name, value in asdict(scores).items()}, step=result.best_epoch)
    measure, error = result.validation[result.best_epoch - 1].criterion()
    accelerator.print(f"Best epoch: {result.best_epoch}, with validation {measure} {error:.4f}.")
    _print_scores(accelerator, experiment.model, scores)

    record = {
        "preset": experiment.preset,
        "recipe": asdict(recipe),
        "seed": experiment.seed,
        "split": [span.stop for span in split],
        **result.record(),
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


def _limits(recipe: Recipe, training: int, validation: int, univariate: bool) -> list[str]:
    """A line for each part whose samples the recipe does not use in full."""
    samples = "samples, each a window of one variate" if univariate else "windows"
    parts = [
        ("Each epoch", recipe.epoch_samples, training),
        ("Validation", recipe.validation_samples, validation),
    ]
    return [
        f"{part} draws {limit:,} of its {count:,} {samples}."
        for part, limit, count in parts
        if 0 < limit < count
    ]


def _as_hyperparameters(settings: Mapping[str, Any]) -> dict[str, Any]:
    """TensorBoard takes only numbers and text."""
    return {name: str(value) if isinstance(value, tuple) else value for name, value in settings.items()}


def _print_scores(accelerator: Accelerator, model_name: str, scores: Scores) -> None:
    errors = scores.errors()

    def row(name: str, cells: Iterable[str]) -> str:
        aligned = (cell.rjust(max(len(measure), 8)) for cell, measure in zip(cells, errors, strict=True))
        return " ".join([name.ljust(12), *aligned])

    accelerator.print(
        f"\nTest errors over {scores.windows:,} windows, in standardised units:",
        row("", errors),
        row(model_name, (f"{error:.4f}" for error, _ in errors.values())),
        row("naive", (f"{error:.4f}" for _, error in errors.values())) + "\n",
        sep="\n",
    )
    error, naive_error = errors[scores.criterion()[0]]
    if error >= naive_error:
        accelerator.print("The model did not beat the naive forecast, which repeats the last value.")
