"""The ops under contract. A new one joins every test with a module here and an entry in OPS."""

from tests.contract.descriptions import causal_conv1d, fft_conv, s4d, s5_scan, selective_scan

OPS = (causal_conv1d.OP, fft_conv.OP, s4d.CONV, s4d.KERNEL, s5_scan.OP, selective_scan.OP)
