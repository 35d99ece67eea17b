"""The commands as a user runs them, on small generated tables."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from accelerate.state import AcceleratorState

from ssmkernels.cli import main
from ssmkernels.forecasting.checkpoints import load_checkpoint

ROOT = Path(__file__).parents[1]
WAVE = np.sin(2 * np.pi * np.arange(500) / 24)
SMALL = "--horizon 12 --lookback 24 --epochs 2 --device cpu --set state=4"
NARROW = {
    "decompssm": "--set width=16",
    "dtmamba": "--set first_width=32 --set second_width=16",
    "timessm": "--set width=8 --set blocks=1 --set head_width=16 --set batch_size=32 --set epoch_samples=640",
}
WITHOUT_EXTRA = (
    "import sys\n"
    "sys.modules.update(dict.fromkeys(['accelerate', 'numpy', 'pandas', 'safetensors', 'tqdm']))\n"
    "from ssmkernels.cli import main; sys.exit(main())"
)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def write_table(path, **columns):
    frame = pd.DataFrame(columns)
    frame.set_axis(pd.date_range("2024-01-01", periods=len(frame), freq="h", name="date")).to_csv(path)
    return path


@pytest.fixture
def table(tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, (3, 500))
    return write_table(
        tmp_path / "table.csv", a=1 + WAVE + noise[0], b=100 - WAVE + noise[1], c=1e4 + noise[2]
    )


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


def train_arguments(table, out, flags, model="decompssm"):
    return [
        "train",
        str(table),
        "--out",
        str(out),
        *f"--model {model} {SMALL} {NARROW[model]} {flags}".split(),
    ]


def train(table, out, flags="", model="decompssm"):
    try:
        return main(train_arguments(table, out, flags, model))
    finally:
        # Accelerate keeps its first choice of device for the whole process.
        AcceleratorState._reset_state(reset_partial_state=True)


def run_python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )


def read_config(out):
    return json.loads((out / "config.json").read_bytes())


def assert_scores_are_the_checkpoints(table, out, first_test_row):
    """Forecast the test windows one at a time with the saved model, and score them with NumPy."""
    checkpoint = load_checkpoint(out)
    rows = pd.read_csv(table, index_col="date").to_numpy()
    training_rows = rows[: checkpoint.training["split"][0]]
    rows = (rows - training_rows.mean(0)) / training_rows.std(0)
    origins = range(first_test_row, len(rows) - 11)
    with torch.no_grad():
        forecasts = [
            checkpoint.model(torch.tensor(rows[None, t - 24 : t]).float())[0].numpy() for t in origins
        ]
    errors = np.array(forecasts) - [rows[t : t + 12] for t in origins]
    scores = checkpoint.training["test"]
    assert scores["windows"] == len(origins)
    assert (scores["mse"], scores["mae"]) == pytest.approx(
        (np.mean(errors**2), np.mean(abs(errors))), rel=1e-4
    )
    if checkpoint.model_name == "timessm":
        windows = np.concatenate([rows[t - 24 : t + 12].T for t in origins])
        fans = checkpoint.model.forecast(torch.tensor(windows[:, :24]), 12).quantiles.detach().numpy()
        misses, levels = windows[:, 24:, None] - fans, np.arange(1, 10) / 10
        losses = 2 * np.maximum(levels * misses, (levels - 1) * misses)
        assert scores["quantile_loss"] == pytest.approx(losses.mean(), rel=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("model", NARROW)
def test_train_beats_naive_prints_both_and_saves_that_model(table, out, capsys, model, device):
    assert train(table, out, f"--device {device} --set learning_rate=0.01", model) == 0
    printed = capsys.readouterr()
    scores = read_config(out)["training"]["test"]
    assert scores["mse"] < scores["naive_mse"] / 2
    lines = [line.split() for line in printed.out.splitlines()]
    first = 0 if model == "timessm" else 1
    assert [model, *(f"{scores[key]:.4f}" for key in ["quantile_loss", "mse", "mae"][first:])] in lines
    assert [
        "naive",
        *(f"{scores[key]:.4f}" for key in ["naive_mae", "naive_mse", "naive_mae"][first:]),
    ] in lines
    assert "epoch 2/2: 100%" in printed.err
    assert "cuda" not in (out / "config.json").read_text()
    assert_scores_are_the_checkpoints(table, out, first_test_row=400)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("model", NARROW)
def test_a_seed_repeats_a_run_exactly(table, tmp_path, model, device):
    def files(name, seed):
        assert train(table, tmp_path / name, f"--seed {seed} --device {device}", model) == 0
        return [path.read_bytes() for path in sorted((tmp_path / name).iterdir())]

    assert files("first", 1) == files("again", 1) != files("other", 2)


def test_test_rows_affect_neither_the_weights_nor_the_scaler(tmp_path):
    for name, ending in (("plain", WAVE[400:]), ("changed", 50 * WAVE[400:] + 7)):
        assert train(write_table(tmp_path / "t.csv", a=np.append(WAVE[:400], ending)), tmp_path / name) == 0
    plain, changed = read_config(tmp_path / "plain"), read_config(tmp_path / "changed")
    assert plain["training"].pop("test") != changed["training"].pop("test")
    assert plain == changed


@pytest.mark.parametrize("model", NARROW)
def test_two_processes_train_and_score_all_33_windows(tmp_path, out, model):
    # The spike is a target of the last window only.
    table = write_table(tmp_path / "table.csv", a=np.append(WAVE[:443], 100), b=WAVE[6:450])
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    # 65 training windows would give one process two batches and the other one.
    result = run_python(
        *launcher, "-m", "ssmkernels.cli", *train_arguments(table, out, "--split 100,400,444", model)
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Test errors over 33 windows") == 1
    assert_scores_are_the_checkpoints(table, out, first_test_row=400)


@needs_cuda
def test_a_gpu_checkpoint_loads_without_a_gpu_or_triton(table, out):
    assert train(table, out, "--device cuda:0") == 0
    script = (
        "import sys, torch; sys.modules['triton'] = None\n"
        "from ssmkernels.forecasting.checkpoints import load_checkpoint\n"
        "print(load_checkpoint(sys.argv[1]).model(torch.arange(72.0).sin().view(1, 24, 3)).tolist())"
    )
    result = run_python("-c", script, out, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
    on_gpu = load_checkpoint(out).model.cuda()(torch.arange(72.0).sin().view(1, 24, 3).cuda())
    torch.testing.assert_close(torch.tensor(json.loads(result.stdout)), on_gpu.cpu(), rtol=1e-4, atol=1e-5)


def test_flags_reach_the_model_and_the_recipe(table, out):
    flags = "--preset authors --split 300,350,450 --set use_gcrm=false --set trend_steps=.1,.2 --set loss=mae"
    assert train(table, out, flags) == 0
    saved = read_config(out)
    config, recipe = saved["config"], saved["training"]["recipe"]
    assert (config["predictor_input"], config["use_gcrm"], config["trend_steps"]) == (
        "mean",
        False,
        [0.1, 0.2],
    )
    assert (recipe["learning_rate"], recipe["loss"], recipe["epochs"]) == (1e-4, "mae", 2)
    assert saved["training"]["split"] == [300, 350, 450]
    assert saved["columns"] == ["a", "b", "c"]


def test_timessm_trains_over_rates_and_lengths_and_is_chosen_by_its_quantile_loss(table, out, capsys):
    flags = "--preset published --set rates=.5,2 --set rate_per_sample=true --set validation_samples=50"
    assert train(table, out, flags, "timessm") == 0
    record, printed = read_config(out)["training"], capsys.readouterr().out
    assert (record["recipe"]["rates"], record["recipe"]["crop_probability"]) == ([0.5, 2], 0.5)
    best = min(record["validation_quantile_loss"])
    assert record["validation_quantile_loss"][record["best_epoch"] - 1] == best
    assert f"with validation quantile loss {best:.4f}" in printed
    assert "Each epoch draws 640 of its 945 samples" in printed
    assert "Validation draws 50 of its 117 samples" in printed


def test_log_with_tensorboard(table, out):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert train(table, out, "--log-with tensorboard") == 0
    logged = events.EventAccumulator(str(out / "logs" / "ssmkernels")).Reload().Scalars("validation_mse")
    assert [event.value for event in logged] == pytest.approx(read_config(out)["training"]["validation_mse"])


@pytest.mark.parametrize(
    "columns",
    [
        pytest.param({"a": np.full(300, 5.0), "b": np.zeros(300), "c": 1e-8 * WAVE[:300]}, id="flat"),
        pytest.param({"a": 50_000 * np.eye(300)[250]}, id="spike in the test rows"),
        pytest.param({"a": 50_000 * np.eye(300)[150]}, id="spike in the training rows"),
        pytest.param(
            {"a": np.where(np.isin(np.arange(500), [200, 499]), np.nan, WAVE), "b": np.nan}, id="blanks"
        ),
        pytest.param({f"v{number}": WAVE[number : number + 150] for number in range(100)}, id="100 columns"),
    ],
)
@pytest.mark.parametrize("model", NARROW)
def test_awkward_series_give_finite_scores_and_weights(tmp_path, out, model, columns):
    table = write_table(tmp_path / "table.csv", **columns)
    assert train(table, out, "--set batch_size=10 --epochs 1", model) == 0
    checkpoint = load_checkpoint(out)
    assert np.isfinite(list(checkpoint.training["test"].values())).all()
    assert all(parameter.isfinite().all() for parameter in checkpoint.model.parameters())


def test_a_checkpoint_is_replaced_only_on_request_and_by_a_sound_run(table, out, capsys):
    def contents():
        return {path.name: path.read_bytes() for path in out.iterdir()}

    assert train(table, out) == 0
    (out / "notes.txt").write_text("mine")
    before = contents()

    assert train(table, out, "--seed 1") == 1
    assert "pass --overwrite" in capsys.readouterr().err
    assert train(table, out, "--overwrite --set learning_rate=1000") == 1
    assert "training diverged in epoch 1" in capsys.readouterr().err
    assert contents() == before

    assert train(table, out, "--overwrite --seed 1") == 0
    assert load_checkpoint(out).training["seed"] == 1
    assert (out / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model lstm", "model is 'lstm'; expected one of 'decompssm', 'dtmamba'"),
        ("--preset paper", "preset is 'paper'; expected one of 'default', 'authors'"),
        ("--set widht=8", "setting is 'widht'; expected one of"),
        ("--set use_adl=no", "use_adl is 'no'; expected true or false"),
        ("--epochs 0", "epochs is 0"),
        ("--horizon 60", "leaves 50 for validation, which needs 60"),
        ("--device tpu", "device is 'tpu'"),
        ("--device cuda:99", "device is 'cuda:99', but torch sees"),
        ("--log-with nothing", "tracker 'nothing' is unknown or not installed"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(table, out, capsys, flags, cause):
    assert train(table, out, flags) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
    assert not out.exists()


@pytest.mark.parametrize("flags", ["--set width", "--set horizon=3", "--seed -1"])
def test_a_malformed_flag_is_a_usage_error(table, out, capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        train(table, out, flags)
    assert f"argument {flags.split()[0]}:" in capsys.readouterr().err


def test_unusable_paths_and_blank_test_rows_are_found_before_training(table, tmp_path, out, capsys):
    blank_end = write_table(tmp_path / "blank.csv", a=np.append(WAVE[:400], [np.nan] * 100))
    for data, folder, cause in [
        (table, table, "cannot be used as a folder"),
        (table, table / "run", "cannot be used as a folder"),
        (tmp_path / "absent.csv", out, "is not a file"),
        (blank_end, out, "in the test rows is blank"),
    ]:
        assert train(data, folder) == 1
        (message,) = capsys.readouterr().err.splitlines()
        assert cause in message


def test_only_train_needs_the_extra(table, out):
    assert "train" in run_python("-c", WITHOUT_EXTRA, "--help").stdout
    # Triton's interpreter, which the test suite switches on, needs NumPy.
    check = run_python("-c", WITHOUT_EXTRA, "check", TRITON_INTERPRET="0")
    assert check.returncode == 0, check.stderr
    result = run_python("-c", WITHOUT_EXTRA, *train_arguments(table, out, ""))
    assert result.returncode == 1
    assert "pip install 'ssmkernels[forecast]'" in result.stderr and "Traceback" not in result.stderr


def test_the_example_table_trains(tmp_path, out):
    assert run_python("examples/make_series.py", tmp_path / "new" / "demo.csv").returncode == 0
    assert train(tmp_path / "new" / "demo.csv", out, "--epochs 1") == 0
    scores = read_config(out)["training"]["test"]
    assert scores["mse"] < scores["naive_mse"]
