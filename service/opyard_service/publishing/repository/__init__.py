"""Triton's model repository: a folder of ONNX models, which a server publishes and warms."""
