"""What clients write: ops, kernels, named arrays and tokens, checked, stored and followed."""
