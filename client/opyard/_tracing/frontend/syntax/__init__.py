"""Finding a function's source, and evaluating it."""
