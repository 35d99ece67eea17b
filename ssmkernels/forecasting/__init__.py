"""Tables, windows, training and checkpoints.

Importing this package, `windows` or `step` needs only torch. The other modules need the [forecast] extra.
"""
