"""Checking a client's kernel. `scenarios` and `widths` pick calls, `values` and `ties` fill them,
`harness` runs the kernel, and `judge` compares. `checks` does all that for one trial, and
`verifier` chooses the trials."""
