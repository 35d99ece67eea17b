"""Checkpoints: a folder with config.json and model.safetensors. docs/training.md defines the format.

Every later release must open format 1. Readers ignore unknown top-level keys, so information can be
added under the same number; a change that older readers would misread takes a new one.
"""

import hashlib
import json
import os
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

import ssmkernels
from ssmkernels.forecasting.scaler import Scaler
from ssmkernels.models.recipes import FAMILIES
from ssmkernels.ops.checks import check_choice

FORMAT = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"

# Two files cannot be replaced at once. A save stages the weights, stages the config, and renames them in
# the same order. The first rename commits it: a staged config is current once no staged weights exist.
_STAGED_CONFIG, _STAGED_WEIGHTS = ".ssmkernels-staged-config", ".ssmkernels-staged-weights"


@dataclass(frozen=True)
class Checkpoint:
    """A trained model with what is needed to apply it to a table."""

    model_name: str
    model: nn.Module
    scaler: Scaler
    time_column: str
    training: dict[str, Any] = field(
        default_factory=dict
    )  # A record of the run; loading does not depend on it.


def prepare_folder(folder: Path, overwrite: bool) -> None:
    """Create `folder` and check that a checkpoint can and may be saved there, before any time is spent."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"{folder} cannot be used as a folder for the checkpoint: {error.strerror}") from error
    present = [name for name in (CONFIG, WEIGHTS) if os.path.lexists(folder / name)]
    if not present:
        return
    try:
        _read_description(folder)
    except (OSError, ValueError) as error:
        raise FileExistsError(
            f"{folder} has a {present[0]} that is not part of a checkpoint which this version reads; "
            "choose another folder"
        ) from error
    if not overwrite:
        raise FileExistsError(
            f"{folder} already holds a checkpoint; choose another folder, or pass --overwrite"
        )


def save_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    """Write `checkpoint`, replacing any in `folder`. However this stops, the old or the new one loads."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in _real_state(checkpoint.model).items()}
    _check_finite(tensors)
    weights = safetensors.torch.save(tensors)
    config: Any = checkpoint.model.config
    description = {
        "format": FORMAT,
        "ssmkernels_version": ssmkernels.__version__,
        "model": checkpoint.model_name,
        "config": asdict(config),
        "time_column": checkpoint.time_column,
        "columns": checkpoint.scaler.columns,
        "scaler": {"mean": checkpoint.scaler.mean, "scale": checkpoint.scaler.scale},
        "weights_sha256": hashlib.sha256(weights).hexdigest(),
        "training": checkpoint.training,
    }
    text = json.dumps(description, indent=2, ensure_ascii=False, allow_nan=False) + "\n"

    folder.mkdir(parents=True, exist_ok=True)
    _settle(folder)
    try:
        _write_through(folder / _STAGED_WEIGHTS, weights)
        _write_through(folder / _STAGED_CONFIG, text.encode())
        (folder / _STAGED_WEIGHTS).replace(folder / WEIGHTS)
    finally:
        _settle(folder)


def load_checkpoint(folder: str | Path) -> Checkpoint:
    """The checkpoint in `folder`, with its model on the CPU in evaluation mode. Any damage is an error."""
    folder = Path(folder)
    try:
        description = _read_description(folder)
        model = _build_model(description)
        weights = (folder / WEIGHTS).read_bytes()
        _load_weights(model, safetensors.torch.load(weights))
        if hashlib.sha256(weights).hexdigest() != description["weights_sha256"]:
            raise ValueError(f"{WEIGHTS} is damaged or belongs to another checkpoint")
        scaler = Scaler(description["columns"], description["scaler"]["mean"], description["scaler"]["scale"])
        return Checkpoint(
            description["model"], model, scaler, description["time_column"], description.get("training", {})
        )
    except KeyError as error:
        raise ValueError(f"cannot load the checkpoint in {folder}: {CONFIG} lacks {error}") from error
    except (ValueError, TypeError, SafetensorError) as error:
        raise ValueError(f"cannot load the checkpoint in {folder}: {error}") from error


def _read_description(folder: Path) -> dict[str, Any]:
    description = json.loads(
        (folder / (_STAGED_CONFIG if _awaits_last_rename(folder) else CONFIG)).read_bytes()
    )
    if not isinstance(description, dict) or not {"format", "ssmkernels_version"} <= description.keys():
        raise ValueError(f"{CONFIG} was not written by ssmkernels")
    if description["format"] != FORMAT:
        raise ValueError(
            f"its format is {description['format']!r}, and this version reads {FORMAT}; upgrade ssmkernels"
        )
    return description


def _build_model(description: dict[str, Any]) -> nn.Module:
    check_choice("model", description["model"], FAMILIES)
    family = FAMILIES[description["model"]]
    # The starting weights are thrown away, so drawing them must not move the caller's random stream.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        return family.model(family.config(**description["config"])).eval()


def _real_state(model: nn.Module) -> dict[str, Tensor]:
    """Views of the model's tensors, the complex ones with a last axis of (real, imaginary)."""
    return {name: torch.view_as_real(t) if t.is_complex() else t for name, t in model.state_dict().items()}


def _load_weights(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    state = _real_state(model)
    if missing := sorted(state.keys() - tensors.keys()):
        raise ValueError(f"{WEIGHTS} lacks {', '.join(missing)}")
    if unknown := sorted(tensors.keys() - state.keys()):
        raise ValueError(f"{WEIGHTS} holds {', '.join(unknown)}, which the model does not have")
    for name, destination in state.items():
        if tensors[name].shape != destination.shape:
            raise ValueError(
                f"{name} has shape {tuple(tensors[name].shape)}; expected {tuple(destination.shape)}"
            )
        destination.copy_(tensors[name])


def _check_finite(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity, so the model is not saved")


def _awaits_last_rename(folder: Path) -> bool:
    return (folder / _STAGED_CONFIG).exists() and not (folder / _STAGED_WEIGHTS).exists()


def _settle(folder: Path) -> None:
    """Finish a save that has committed, or clear away one that has not."""
    if _awaits_last_rename(folder):
        (folder / _STAGED_CONFIG).replace(folder / CONFIG)
    # The config goes first: left alone, it would count as committed.
    for name in (_STAGED_CONFIG, _STAGED_WEIGHTS):
        (folder / name).unlink(missing_ok=True)


def _write_through(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
