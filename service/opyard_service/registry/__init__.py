"""Ops, kernels, functions, expanders and adaptations, and the programs built from them. No I/O."""
