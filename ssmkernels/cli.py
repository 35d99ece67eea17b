"""The `ssmkernels` command. Subcommands import their own code, so only `train` needs the [forecast] extra."""

import argparse
import ast
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ssmkernels

_FORECAST_EXTRA = ("accelerate", "numpy", "pandas", "safetensors", "tqdm")
_SIZES_SET_ELSEWHERE = {"horizon": "--horizon", "lookback": "--lookback", "variates": "the table's columns"}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _make_parser().parse_args(argv)
    try:
        return arguments.command(arguments)
    except KeyboardInterrupt:
        print("ssmkernels: interrupted", file=sys.stderr)
        return 130


def _check(_: argparse.Namespace) -> int:
    from ssmkernels.check import run

    return run()


def _train(arguments: argparse.Namespace) -> int:
    try:
        from ssmkernels.forecasting.experiment import Experiment, run_experiment
        from ssmkernels.forecasting.training import DivergenceError
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _FORECAST_EXTRA:
            raise
        return _fail(f"train needs {package}; install the extra with: pip install 'ssmkernels[forecast]'")

    options = vars(arguments).copy()
    del options["command"]
    options["settings"] = dict(arguments.settings)
    if (epochs := options.pop("epochs")) is not None:
        options["settings"]["epochs"] = epochs
    try:
        run_experiment(Experiment(**options))
    except (ValueError, OSError, DivergenceError) as error:
        return _fail(str(error))
    return 0


def _fail(message: str) -> int:
    print(f"ssmkernels: error: {message}", file=sys.stderr)
    return 1


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ssmkernels", description=ssmkernels.__doc__)
    parser.add_argument("--version", action="version", version=ssmkernels.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    summary = "show the versions and back ends, and test the kernels against their references"
    commands.add_parser("check", help=summary, description=summary).set_defaults(command=_check)

    summary = "train a forecaster on a table, score it on the last rows and save a checkpoint"
    train = commands.add_parser("train", help=summary, description=summary)
    train.set_defaults(command=_train)
    add = train.add_argument
    add(
        "data", type=Path, help="a CSV file, plain or .gz, with a date column and one column for each variate"
    )
    add("--model", required=True, help="the forecaster: decompssm, dtmamba or timessm")
    add("--horizon", type=int, required=True, help="rows to forecast")
    add("--out", type=Path, required=True, help="the checkpoint's folder")
    add("--overwrite", action="store_true", help="replace a checkpoint that is already in that folder")
    add(
        "--lookback",
        type=int,
        help="rows that each forecast reads (default: 96, or 1024 for the published preset)",
    )
    add(
        "--split",
        default="0.7,0.1,0.2",
        help="training, validation and test as fractions, or as the rows at which they end, such as "
        "8640,11520,14400 (default: %(default)s)",
    )
    add(
        "--preset",
        default="default",
        help="the model's settings and recipe: default, authors for decompssm, or published for timessm",
    )
    add(
        "--set",
        type=_setting,
        action="append",
        default=[],
        dest="settings",
        metavar="KEY=VALUE",
        help="change one setting of the preset, such as state=32 or loss=mae; may be repeated",
    )
    add("--epochs", type=int, help="the most epochs to train for (default: the preset's)")
    add("--seed", type=_seed, default=2021, help="the same seed repeats a run exactly (default: %(default)s)")
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: cuda if there is one, or else cpu)")
    add(
        "--log-with",
        action="append",
        default=[],
        metavar="TRACKER",
        help="an Accelerate tracker, such as tensorboard or wandb; may be repeated",
    )
    return parser


def _setting(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where the value is a number, true, false, a list such as 0.01,0.1, or a word."""
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    if key in _SIZES_SET_ELSEWHERE:
        raise argparse.ArgumentTypeError(f"{key} is set by {_SIZES_SET_ELSEWHERE[key]}")
    try:
        return key, ast.literal_eval(value.capitalize())  # Python spells true as True.
    except (ValueError, SyntaxError):
        return key, value


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {2**32 - 1}")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
