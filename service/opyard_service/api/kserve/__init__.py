"""The KServe v2 door, which Triton's HTTP clients speak. Every op is a model."""
