"""Preparing the nodes of `ai.onnx.ml`, whose attributes hold a whole model, as it loads."""
