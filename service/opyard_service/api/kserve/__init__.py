"""The KServe v2 protocol, which Triton's HTTP clients speak. Every op is a model."""
