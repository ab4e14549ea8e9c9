"""Checking a client's kernel. `scenarios` picks calls, `values` fills them, `rig` runs the kernel,
and `judge` compares. `checks` does all that for one trial, and `verifier` chooses the trials."""
