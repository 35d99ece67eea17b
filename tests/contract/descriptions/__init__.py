"""The ops under contract. A new one joins every test with a module here and an entry in OPS."""

from tests.contract.descriptions import causal_conv1d, s5_scan, selective_scan

OPS = (causal_conv1d.OP, s5_scan.OP, selective_scan.OP)
