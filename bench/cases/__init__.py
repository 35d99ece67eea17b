"""The registry of benchmark cases."""

from bench.cases import decompssm, s5_layer, s5_scan, selective_scan

CASES = {
    case.name: case
    for case in (
        selective_scan.CASE,
        selective_scan.AT_LENGTH_1,
        s5_scan.CASE,
        s5_layer.CASE,
        decompssm.CASE,
    )
}
