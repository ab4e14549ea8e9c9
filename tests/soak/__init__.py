"""Many clients and many faults at once. `make soak` runs it, and docs/operating.md describes it."""
