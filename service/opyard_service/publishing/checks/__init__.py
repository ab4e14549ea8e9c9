"""Checking published kernels on the calls that they really get."""
