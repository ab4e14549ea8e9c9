"""Checking a client's kernel: `scenarios` picks calls, `values` fills them, `rig` runs the kernel,
`judge` compares, and `verifier` drives them."""
