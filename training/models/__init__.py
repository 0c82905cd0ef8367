"""The neural networks and their ONNX export."""
