"""Builds the ONNX graph that runs a model: weights, caches and nodes."""
