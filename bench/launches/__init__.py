"""The GPU launches that `python -m bench static` compiles, one module for each op and back end.

A module here is found by its presence. It has `inspect(capability, count)`, which yields one row of a table
for each launch, with a "verdict" that starts with "FAILS" if a check does. `count` asks for instruction
counts too. For Triton kernels, `bench.triton_rows.inspector` makes that function from a table of calls.
"""
