"""Importing ONNX models. Only `convert` needs the onnx package: a stored model runs without it."""
