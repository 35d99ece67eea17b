"""The registry of benchmark cases."""

from bench.cases import (
    causal_conv1d,
    decode_steps,
    decompssm,
    dtmamba,
    fft_conv,
    mamba_layer,
    mamba_token,
    s4d_conv,
    s4d_parts,
    s5_layer,
    s5_scan,
    selective_scan,
    timessm,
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
        s5_scan.CASE,
        s5_layer.CASE,
        fft_conv.CASE,
        s4d_conv.CASE,
        s4d_parts.FILTER,
        s4d_parts.STEP,
        timessm.FORECAST,
        # Last, because on a CPU a training step tunes the process's allocator, as the others' users do not.
        dtmamba.CASE,
        dtmamba.WITH_TRANSPOSED_TWIN,
        decompssm.CASE,
        timessm.CASE,
        timessm.WITH_RATES,
    )
}
