"""Benchmarks of ssmkernels beside its peers. docs/benchmarks.md gives the method."""

import argparse
import sys
from pathlib import Path

import torch

from bench import gpu, record, report, static, suite
from bench.cases import CASES


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", type=torch.device)
    parser.add_argument("--random-shapes", type=int, metavar="SEED", help="shapes that nobody tuned for")
    out_help = (
        "the record to write; by default the device's own in bench/results/, or runs/bench.json for a part"
    )
    parser.add_argument("--out", type=Path, help=out_help)
    commands = parser.add_subparsers(dest="command")

    compiling = commands.add_parser(
        "static", help="compile the GPU kernels and count their instructions; needs no GPU"
    )
    compiling.add_argument("--arch", nargs="+", type=int, default=[80, 90], help="compute capabilities")
    compiling.add_argument("--only", nargs="+", choices=static.MODULES, default=static.MODULES)

    visit = commands.add_parser("gpu", help="smoke test, tests, compute-sanitizer, launch sweep and timings")
    visit.add_argument("--stages", nargs="+", choices=gpu.STAGES, default=list(gpu.STAGES))
    visit.add_argument("--dry-run", action="store_true", help="rehearse on the CPU with tiny shapes")
    visit.add_argument("--commit", help="the commit to record, where the source was copied without git")
    visit.add_argument("--out", type=Path, help=out_help)

    commands.add_parser("report", help="write the tables and the plot of the records in bench/results/")
    return parser


def main() -> int:
    arguments = _parser().parse_args()
    scratch = record.ROOT / "runs" / "bench.json"
    if arguments.command == "static":
        return static.run(arguments.arch, arguments.only)
    if arguments.command == "report":
        from bench import plot

        paths = sorted(record.RESULTS.glob("*.json"))
        for path in paths:
            path.with_suffix(".md").write_text(report.markdown(record.load(path)), encoding="utf-8")
        plot.draw([record.load(path) for path in paths], record.RESULTS / "speedups.png")
        return 0

    status = 0
    if arguments.command == "gpu":
        if not arguments.dry_run and not torch.cuda.is_available():
            sys.exit("torch sees no GPU; `python -m bench gpu --dry-run` rehearses without one")
        path = arguments.out or (scratch if arguments.dry_run else record.default_path(torch.device("cuda")))
        status = gpu.run(arguments.stages, path, arguments.dry_run, arguments.commit)
    else:
        whole = arguments.random_shapes is None and arguments.cases == list(CASES)
        path = arguments.out or (record.default_path(arguments.device) if whole else scratch)
        record.begin(path, arguments.device)
        suite.run(arguments.cases, arguments.device, path, arguments.random_shapes)
    print(report.markdown(record.load(path)))
    return status


if __name__ == "__main__":
    sys.exit(main())
