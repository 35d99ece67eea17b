"""The registry of benchmark cases."""

from bench.cases import decompssm, s5_layer, s5_scan

CASES = {module.CASE.name: module.CASE for module in (s5_scan, s5_layer, decompssm)}
