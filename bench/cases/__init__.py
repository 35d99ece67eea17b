"""The registry of benchmark cases."""

from bench.cases import (
    causal_conv1d,
    decode_steps,
    decompssm,
    dtmamba,
    mamba_layer,
    mamba_token,
    s5_layer,
    s5_scan,
    selective_scan,
)

CASES = {
    case.name: case
    for case in (
        selective_scan.CASE,
        selective_scan.AT_LENGTH_1,
        causal_conv1d.CASE,
        decode_steps.CONVOLUTION,
        decode_steps.SCAN,
        mamba_layer.CASE,
        mamba_token.CASE,
        dtmamba.CASE,
        dtmamba.WITH_TRANSPOSED_TWIN,
        s5_scan.CASE,
        s5_layer.CASE,
        decompssm.CASE,
    )
}
