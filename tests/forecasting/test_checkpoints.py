import errno
import itertools
import json
import math
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from ssmkernels.forecasting.checkpoints import Checkpoint, load_checkpoint, prepare_folder, save_checkpoint
from ssmkernels.forecasting.scaler import Scaler
from ssmkernels.models import DecompSSM, DecompSSMConfig
from ssmkernels.models.recipes import FAMILIES

DATA = Path(__file__).parents[1] / "data"
FILES = {"config.json", "model.safetensors"}


def make_checkpoint(width=8, **settings):
    model = DecompSSM(DecompSSMConfig(8, 2, 2, width=width, state=4, **settings))
    return Checkpoint(
        "decompssm", model, Scaler(["a", "b °C"], [0.1, 1e9], [1 / 3, 1e-8]), "date", {"seed": 1}
    )


def assert_same(actual, expected):
    assert {**vars(actual), "model": actual.model.config} == {
        **vars(expected),
        "model": expected.model.config,
    }
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)


def names_in(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize(
    "settings",
    [{}, {"mixer": "attention"}, {"mixer": "mamba"}, {"mixer": "mamba2", "width": 32}, {"use_gt_ssm": False}],
    ids=str,
)
def test_round_trip_is_exact(tmp_path, settings):
    checkpoint = make_checkpoint(**settings)
    save_checkpoint(checkpoint, tmp_path)
    random_state = torch.get_rng_state()
    loaded = load_checkpoint(tmp_path)

    assert_same(loaded, checkpoint)
    assert not loaded.model.training
    assert torch.equal(torch.get_rng_state(), random_state)
    assert names_in(tmp_path) == FILES
    assert {tensor.dtype for tensor in load_file(tmp_path / "model.safetensors").values()} == {torch.float32}


@pytest.mark.parametrize("model", FAMILIES)
def test_format_1_still_opens_and_forecasts_as_it_did(model):
    """Users hold checkpoints like this one. If this fails, mend the loader and leave the fixture alone."""
    checkpoint = load_checkpoint(DATA / f"{model}-format-1")
    recorded = load_file(DATA / f"{model}-format-1-forecast.safetensors")
    assert checkpoint.scaler.columns == ["temperature", "humidity", "occupancy", "power"]
    forecast = checkpoint.scaler.inverse(checkpoint.model(recorded["standardised_history"]))
    torch.testing.assert_close(forecast, recorded["forecast"], rtol=1e-5, atol=1e-4)
    if model == "timessm":
        fan = checkpoint.model.forecast(recorded["standardised_history"][0].T, 4, 0.5)
        torch.testing.assert_close(fan.quantiles, recorded["quantiles_at_half_rate"], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors: tensors.pop("branches.trend.s5.seq.Lambda"), "lacks branches.trend.s5.seq.Lambda"),
        (lambda tensors: tensors.update(extra=torch.zeros(1)), "holds extra"),
        (
            lambda tensors: tensors.update({"embedding.bias": torch.zeros(1)}),
            r"embedding.bias has shape \(1,\)",
        ),
        (lambda tensors: tensors["embedding.bias"].add_(1), "damaged or belongs to another checkpoint"),
    ],
)
def test_damaged_weights_are_refused(tmp_path, damage, cause):
    save_checkpoint(make_checkpoint(), tmp_path)
    path = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    damage(tensors)
    save_file(tensors, path)
    with pytest.raises(ValueError, match=cause):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda description: description.update(format=2), "format is 2.*upgrade"),
        (lambda description: description.update(model="other"), "model is 'other'"),
        (lambda description: description.pop("scaler"), "lacks 'scaler'"),
        (lambda description: description["scaler"].update(scale=[1, 0]), "scale 0"),
        (lambda description: description["config"].update(depth=2), "depth"),
    ],
)
def test_a_damaged_or_newer_config_is_refused(tmp_path, damage, cause):
    save_checkpoint(make_checkpoint(), tmp_path)
    path = tmp_path / "config.json"
    description = json.loads(path.read_bytes())
    damage(description)
    path.write_text(json.dumps(description))
    with pytest.raises(ValueError, match=cause):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize("name", sorted(FILES))
def test_a_cut_off_file_is_refused(tmp_path, name):
    save_checkpoint(make_checkpoint(), tmp_path)
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size - 10)
    with pytest.raises(ValueError, match="cannot load the checkpoint"):
        load_checkpoint(tmp_path)


def test_a_model_with_nan_is_not_saved(tmp_path):
    checkpoint = make_checkpoint()
    checkpoint.model.branches.trend.s5.seq.Lambda.data[0] = math.nan
    with pytest.raises(ValueError, match="Lambda holds NaN"):
        save_checkpoint(checkpoint, tmp_path)
    assert not names_in(tmp_path)


@pytest.mark.parametrize("failing_write", [0, 1])
def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path, monkeypatch, failing_write):
    old = make_checkpoint()
    save_checkpoint(old, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    writes = itertools.count()

    def fsync(_):
        if next(writes) == failing_write:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        save_checkpoint(make_checkpoint(width=16), tmp_path)
    assert_same(load_checkpoint(tmp_path), old)
    assert names_in(tmp_path) == FILES | {"notes.txt"}


def states_during_save(checkpoint, folder):
    """Copies of `folder` as a kill would leave it before each write, rename and deletion, and at the end."""
    copies = []

    def snapshot():
        copies.append(shutil.copytree(folder, folder.with_name(f"{folder.name}-{len(copies)}")))

    def after_snapshot(function):
        return lambda *arguments: (snapshot(), function(*arguments))

    with pytest.MonkeyPatch.context() as patch:
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, after_snapshot(getattr(os, name)))
        save_checkpoint(checkpoint, folder)
    snapshot()
    return copies


def test_a_kill_at_any_moment_of_two_saves_in_a_row_leaves_a_whole_checkpoint(tmp_path):
    by_width = {width: make_checkpoint(width) for width in (2, 4, 6)}

    def width_in(folder):
        loaded = load_checkpoint(folder)
        assert_same(loaded, by_width[loaded.model.config.width])
        return loaded.model.config.width

    save_checkpoint(by_width[2], tmp_path / "run")
    killed = states_during_save(by_width[4], tmp_path / "run")
    assert {width_in(folder) for folder in killed} == {2, 4}
    for folder in killed:
        before = width_in(folder)
        assert {width_in(copy) for copy in states_during_save(by_width[6], folder)} == {before, 6}


@pytest.mark.parametrize("name", sorted(FILES))
def test_another_programs_file_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text('{"format": 1}')
    with pytest.raises(FileExistsError, match=f"has a {name} that is not part of a checkpoint"):
        prepare_folder(tmp_path, overwrite=True)
