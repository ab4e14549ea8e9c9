"""Timing published kernels beside what would otherwise run."""
