"""Many clients and many faults at once. `make soak` runs it: see docs/reference/testing.md."""
