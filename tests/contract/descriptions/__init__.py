"""The ops under contract. A new one joins every test with a module here and an entry in OPS."""

from tests.contract.descriptions import s5_scan, selective_scan

OPS = (s5_scan.OP, selective_scan.OP)
