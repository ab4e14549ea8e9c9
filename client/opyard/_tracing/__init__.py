"""From a Python function to a graph: `jit`, gradients, and the bodies of registered ops."""
