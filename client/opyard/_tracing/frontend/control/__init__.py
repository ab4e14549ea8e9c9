"""Python's branches and loops, as `cond`, `scan` and `while_loop`."""
