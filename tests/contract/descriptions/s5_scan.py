"""`s5_scan`, described for the contract suite."""

import math

import torch

import ssmkernels
from tests.contract.description import Argument, Op, Variant
from tests.contract.draws import between, constant, with_zeros


def _modes(low, high, angles=(0.55 * math.pi, 1.45 * math.pi)):
    """Values of Λ with magnitudes from `low` to `high`. The default angles all decay."""
    return lambda shape: torch.polar(between(low, high)(shape), torch.empty(shape).uniform_(*angles))


_usual_modes = _modes(0.3, 3)


def _variant(direction="forward", scale=("batch", "length"), groups=None, pairs=False, **options):
    """`scale` is step_scale's axes, or its value if it is no tensor. `pairs` avoids complex dtypes."""
    group_axis = () if groups is None else (groups,)
    directions = [direction] if isinstance(direction, str) else direction
    scan_axis = (len(directions) + directions.count("both"),) if "both" in directions else group_axis
    mode_axes, state_axes = (*group_axis, "state"), ("batch", *scan_axis, "state")
    arguments = {
        "x": Argument(("batch", "length", *mode_axes, 2)),
        "Lambda": Argument(mode_axes, _usual_modes),
        "step": Argument(mode_axes, between(0.02, 0.5)),
    }
    state = Argument(state_axes, lambda shape: torch.randn(shape, dtype=torch.complex64))
    if pairs:
        arguments["Lambda"] = Argument(
            (*mode_axes, 2), lambda shape: torch.view_as_real(_usual_modes(shape[:-1]))
        )
        state = Argument((*state_axes, 2))
    if isinstance(scale, tuple):
        arguments["step_scale"] = Argument(scale, between(0.5, 2))
    else:
        options["step_scale"] = scale
    return Variant(
        arguments,
        out_axes=("batch", "length", *scan_axis, "state", 2),
        options={"direction": direction, **options},
        state=state,
        time_order={"forward": 1, "backward": -1}.get(str(direction)),
    )


def _slowest_rate(arguments):
    Lambda, scale = arguments["Lambda"], arguments.get("step_scale", torch.ones(()))
    rates = (Lambda if Lambda.is_complex() else torch.view_as_complex(Lambda)).abs() * arguments["step"]
    return float(rates.min() * scale.mean()) if rates.numel() and scale.numel() else 0.0


_unit_step = between(0.9, 1.1)

OP = Op(
    name="s5_scan",
    function=ssmkernels.s5_scan,
    variants={
        "forward": _variant(),
        "backward": _variant("backward"),
        "both": _variant("both"),
        "unscaled": _variant(scale=None),
        "unscaled_both": _variant("both", scale=None),
        "scale_number": _variant(scale=0.7),
        "scale_scalar": _variant(scale=()),
        "scale_each_row": _variant(scale=("batch",)),
        "bilinear": _variant("backward", discretization="bilinear"),
        "unscaled_bilinear": _variant(scale=None, discretization="bilinear"),
        "real_pairs": _variant(pairs=True),
        "groups": _variant(groups="groups"),
        "mixed_groups": _variant(["backward", "both", "forward"], ("batch", "length", 3), groups=3),
    },
    core_variants=("both", "unscaled", "bilinear"),
    sizes={"batch": 2, "length": 33, "groups": 2, "state": 4},
    width_axis="state",
    takes_seq_idx=True,
    memory_limit=1.5,
    checkpoint_limit=1 / 8,
    regimes={
        "zero_modes": {"Lambda": constant(0j)},
        "some_zero_modes": {"Lambda": with_zeros(_usual_modes)},
        "zero_steps": {"step": with_zeros(_unit_step), "step_scale": with_zeros(_unit_step)},
        # |Λ|² underflows float32.
        "vanishing_modes": {"Lambda": _modes(1e-26, 1e-24)},
        "tiny_steps": {"step": between(1e-8, 1e-7)},
        "slow": {"Lambda": _modes(1e-4, 1e-3), "step": _unit_step},
        # Kernels change from a series to exp(z) - 1 somewhere in these two.
        "near_0.05": {"Lambda": _modes(0.03, 0.12), "step": _unit_step},
        "near_0.5": {"Lambda": _modes(0.2, 0.7), "step": _unit_step},
        "fast": {"Lambda": _modes(10, 100), "step": _unit_step},
        "huge": {"Lambda": _modes(1e3, 1e4), "step": between(1e2, 1e4)},
        "undamped": {"Lambda": lambda shape: 1j * torch.randn(shape)},
        "growing": {"Lambda": _modes(0.1, 0.5, angles=(-1, 1))},
        # The fastest mode of a HiPPO block of 64, at the steps that S5 starts with.
        "hippo": {"Lambda": constant(-0.5 + 1303j), "step": between(1e-3, 1e-1)},
    },
    long_regimes=("zero_modes", "slow"),
    slowest_rate=_slowest_rate,
)
