"""The training loop that serves every model."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from tqdm import tqdm

from ssmkernels.forecasting.scoring import Scores, score
from ssmkernels.forecasting.step import TrainingStep
from ssmkernels.forecasting.windows import Windows
from ssmkernels.models.recipes import Recipe

# Normalisation layers can keep an exploded model's numbers finite, so NaN is not the only sign.
_DIVERGED_ERROR_RATIO = 1000
# Scoring keeps nothing for a backward pass, so larger batches fit in the same memory.
_SCORING_BATCH_RATIO = 4


class DivergenceError(RuntimeError):
    """Training made the model's weights or errors blow up."""


@dataclass(frozen=True)
class Fit:
    best_epoch: int
    validation: list[Scores]  # After each epoch.

    @property
    def validation_mse(self) -> list[float]:
        return [scores.mse for scores in self.validation]

    def record(self) -> dict[str, Any]:
        """The best epoch, and each epoch's validation errors under the names that trackers get."""
        epochs = [_validation_errors(scores) for scores in self.validation]
        return {
            "best_epoch": self.best_epoch,
            **{name: [each[name] for each in epochs] for name in epochs[0]},
        }


def fit(
    model: nn.Module,
    training: Windows,
    validation: Windows,
    recipe: Recipe,
    accelerator: Accelerator,
    seed: int,
) -> Fit:
    """Train `model`, and leave it in evaluation mode with the weights of its best epoch on `validation`.

    `seed` orders the windows and must be the same in all processes.
    """
    step = TrainingStep(model, recipe, accelerator)
    generator = torch.Generator().manual_seed(seed)
    if recipe.validation_samples:
        validation = validation.thinned(recipe.validation_samples)
    error_limit = _DIVERGED_ERROR_RATIO * max(evaluate(model, validation, recipe, accelerator).mse, 1.0)
    history: list[Scores] = []
    best_epoch, best_error, best_weights = 0, math.inf, {}
    for epoch in range(1, recipe.epochs + 1):
        share = _shuffled_share(len(training), recipe.epoch_samples, generator, accelerator)
        steps = math.ceil(len(share) / recipe.batch_size)
        with tqdm(
            desc=f"epoch {epoch}/{recipe.epochs}",
            total=steps,
            unit="step",
            disable=not accelerator.is_main_process,
        ) as progress:
            model.train()
            total = torch.zeros((), dtype=torch.float64, device=accelerator.device)
            for number, batch in enumerate(training.batches(share, recipe.batch_size)):
                rate = recipe.learning_rate_in(epoch, number / steps)
                step.set_learning_rate(rate)
                total += step(batch)
                progress.update()
            loss = accelerator.reduce(total, "mean").item() / steps
            scores = evaluate(model, validation, recipe, accelerator)
            measure, error = scores.criterion()
            progress.set_postfix_str(f"loss {loss:.4f}, validation {measure} {error:.4f}")
        accelerator.log(
            {"training_loss": loss, **_validation_errors(scores), "learning_rate": rate}, step=epoch
        )

        if not (math.isfinite(loss) and scores.mse < error_limit):
            raise DivergenceError(
                f"training diverged in epoch {epoch}: the loss is {loss:.4g} and the validation MSE is "
                f"{scores.mse:.4g}. Try a learning_rate below {recipe.learning_rate:g}"
            )
        if error < best_error:
            best_epoch, best_error, best_weights = epoch, error, copy.deepcopy(model.state_dict())
        history.append(scores)
        if epoch - best_epoch >= recipe.patience:
            break
    model.load_state_dict(best_weights)
    return Fit(best_epoch, history)


def evaluate(model: nn.Module, windows: Windows, recipe: Recipe, accelerator: Accelerator) -> Scores:
    """Put `model` in evaluation mode and score it."""
    return score(model.eval(), windows, _SCORING_BATCH_RATIO * recipe.batch_size, accelerator)


def _validation_errors(scores: Scores) -> dict[str, float]:
    measure, error = scores.criterion()
    return {"validation_mse": scores.mse, f"validation_{measure.lower().replace(' ', '_')}": error}


def _shuffled_share(count: int, limit: int, generator: torch.Generator, accelerator: Accelerator) -> Tensor:
    """This process's windows for an epoch. A few repeat so that all processes take equally many steps."""
    processes = accelerator.num_processes
    steps = math.ceil(min(count, limit or count) / processes)
    positions = torch.arange(accelerator.process_index, steps * processes, processes)
    return torch.randperm(count, generator=generator)[positions % count]
