"""`s5_scan`, described for the contract suite."""

import torch

import ssmkernels
from tests.contract.description import Argument, Op, Variant
from tests.contract.draws import between, complex_normal, constant, hard_modes, usual_modes


def _variant(direction="forward", scale=("batch", "length"), groups=None, pairs=False, **options):
    """`scale` is step_scale's axes, or its value if it is no tensor. `pairs` avoids complex dtypes."""
    group_axis = () if groups is None else (groups,)
    directions = [direction] if isinstance(direction, str) else direction
    scan_axis = (len(directions) + directions.count("both"),) if "both" in directions else group_axis
    mode_axes, state_axes = (*group_axis, "state"), ("batch", *scan_axis, "state")
    arguments = {
        "x": Argument(("batch", "length", *mode_axes, 2)),
        "Lambda": Argument(mode_axes, usual_modes),
        "step": Argument(mode_axes, between(0.02, 0.5)),
    }
    state = Argument(state_axes, complex_normal)
    if pairs:
        arguments["Lambda"] = Argument(
            (*mode_axes, 2), lambda shape: torch.view_as_real(usual_modes(shape[:-1]))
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
        **hard_modes("Lambda"),
        # The fastest mode of a HiPPO block of 64, at the steps that S5 starts with.
        "hippo": {"Lambda": constant(-0.5 + 1303j), "step": between(1e-3, 1e-1)},
    },
    long_regimes=("zero_modes", "slow"),
    slowest_rate=_slowest_rate,
)
