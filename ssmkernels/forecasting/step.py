"""One optimisation step: forward, loss, backward and AdamW."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ssmkernels.forecasting.allocator import keep_freed_memory
from ssmkernels.forecasting.cuda_graph import GraphedStep
from ssmkernels.forecasting.windows import Batch
from ssmkernels.models.recipes import QuantileRecipe, Recipe
from ssmkernels.models.timessm_objective import QuantileObjective

if TYPE_CHECKING:
    from accelerate import Accelerator


class Objective(nn.Module):
    """The training loss of any model that has `forecast_with_auxiliary_loss(history)`.

    It is a module because distributed training and mixed precision wrap only a module's `forward`.
    """

    def __init__(self, model: nn.Module, loss: str) -> None:
        super().__init__()
        self.model: Any = model
        self.penalty = {"mse": torch.square, "mae": torch.abs}[loss]

    def forward(self, history: Tensor, target: Tensor, valid: Tensor) -> Tensor:
        forecast, auxiliary = self.model.forecast_with_auxiliary_loss(history)
        error = torch.where(valid, forecast - target, 0)
        return self.penalty(error).sum() / valid.sum().clamp(min=1) + auxiliary


class TrainingStep:
    """Trains `model`, which is already on its device, on one batch per call. Nothing waits for the device.

        step = TrainingStep(model, recipe)
        loss = step(Batch(history, target, valid))

    Args:
        recipe: gives the loss, the optimiser's settings and the starting learning rate.
        accelerator: adds its data parallelism and mixed precision.
        cuda_graph: whether a single CUDA device replays a graph for batches of the first one's shape.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        accelerator: "Accelerator | None" = None,
        *,
        cuda_graph: bool = True,
    ) -> None:
        self._parameters = list(model.parameters())
        device = self._parameters[0].device
        self._on_cuda = device.type == "cuda"
        if device.type == "cpu":
            keep_freed_memory()

        # Fused Adam refuses complex tensors. Plain Adam treats their two parts separately, as these views do.
        self._real_views = {p: torch.view_as_real(p.detach()) for p in self._parameters if p.is_complex()}
        self._optimizer = torch.optim.AdamW(
            [self._real_views.get(parameter, parameter) for parameter in self._parameters],
            # A graph would freeze a number, but it reads a tensor at every replay.
            lr=torch.tensor(recipe.learning_rate, dtype=torch.float32, device=device),
            betas=(0.9, recipe.beta2),
            weight_decay=recipe.weight_decay,
            fused=True,
        )
        self._objective = _make_objective(model, recipe)
        self._gradient_clip = recipe.gradient_clip
        self._backward, self._clip = Tensor.backward, nn.utils.clip_grad_norm_
        if accelerator is not None:
            self._objective, self._optimizer = accelerator.prepare(self._objective, self._optimizer)
            self._backward, self._clip = accelerator.backward, accelerator.clip_grad_norm_
            # float16's loss scaler waits for the device at every step.
            cuda_graph = cuda_graph and accelerator.num_processes == 1 and accelerator.scaler is None
        self._graphed = GraphedStep(self._run, device) if cuda_graph and self._on_cuda else None

    def __call__(self, batch: Batch) -> Tensor:
        """The batch's loss before the update, on the device."""
        return self._run(batch) if self._graphed is None else self._graphed(batch)

    def set_learning_rate(self, rate: float) -> None:
        self._optimizer.param_groups[0]["lr"].fill_(rate)

    def _run(self, batch: Batch) -> Tensor:
        for parameter in self._parameters:
            parameter.grad = None
        loss = self._objective(*batch)
        self._backward(loss)
        for parameter, view in self._real_views.items():
            view.grad = None if parameter.grad is None else torch.view_as_real(parameter.grad)
        if self._gradient_clip:
            self._clip(self._optimizer.param_groups[0]["params"], self._gradient_clip)
        # Fused Adam runs the same either way, but it refuses a capture without this flag and warns of an
        # eager step with it.
        capturing = self._on_cuda and torch.cuda.is_current_stream_capturing()
        self._optimizer.param_groups[0]["capturable"] = capturing
        self._optimizer.step()
        return loss.detach()


def _make_objective(model: Any, recipe: Recipe) -> nn.Module:
    if isinstance(recipe, QuantileRecipe):
        return QuantileObjective(model, recipe)
    return Objective(model, recipe.loss)
