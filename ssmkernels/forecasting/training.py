"""The training loop that serves every model."""

import copy
import math
from dataclasses import dataclass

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
    validation_mse: list[float]  # After each epoch.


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
    error_limit = _DIVERGED_ERROR_RATIO * max(evaluate(model, validation, recipe, accelerator).mse, 1.0)
    errors: list[float] = []
    best_epoch, best_weights = 0, {}
    for epoch in range(1, recipe.epochs + 1):
        rate = recipe.learning_rate_in(epoch)
        step.set_learning_rate(rate)
        share = _shuffled_share(len(training), generator, accelerator)
        steps = math.ceil(len(share) / recipe.batch_size)
        with tqdm(
            desc=f"epoch {epoch}/{recipe.epochs}",
            total=steps,
            unit="step",
            disable=not accelerator.is_main_process,
        ) as progress:
            model.train()
            total = torch.zeros((), dtype=torch.float64, device=accelerator.device)
            for batch in training.batches(share, recipe.batch_size):
                total += step(batch)
                progress.update()
            loss = accelerator.reduce(total, "mean").item() / steps
            error = evaluate(model, validation, recipe, accelerator).mse
            progress.set_postfix_str(f"loss {loss:.4f}, validation MSE {error:.4f}")
        accelerator.log({"training_loss": loss, "validation_mse": error, "learning_rate": rate}, step=epoch)

        if not (math.isfinite(loss) and error < error_limit):
            raise DivergenceError(
                f"training diverged in epoch {epoch}: the loss is {loss:.4g} and the validation MSE is "
                f"{error:.4g}. Try a learning_rate below {recipe.learning_rate:g}"
            )
        if error < min(errors, default=math.inf):
            best_epoch, best_weights = epoch, copy.deepcopy(model.state_dict())
        errors.append(error)
        if epoch - best_epoch >= recipe.patience:
            break
    model.load_state_dict(best_weights)
    return Fit(best_epoch, errors)


def evaluate(model: nn.Module, windows: Windows, recipe: Recipe, accelerator: Accelerator) -> Scores:
    """Put `model` in evaluation mode and score it."""
    return score(model.eval(), windows, _SCORING_BATCH_RATIO * recipe.batch_size, accelerator)


def _shuffled_share(count: int, generator: torch.Generator, accelerator: Accelerator) -> Tensor:
    """This process's windows for an epoch. A few repeat so that all processes take equally many steps."""
    processes = accelerator.num_processes
    positions = torch.arange(accelerator.process_index, math.ceil(count / processes) * processes, processes)
    return torch.randperm(count, generator=generator)[positions % count]
