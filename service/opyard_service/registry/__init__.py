"""Ops, kernels, functions, expanders and adaptations, and choosing among them. No I/O."""
