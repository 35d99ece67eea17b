"""The fused ops, one package each."""
