"""Export to ONNX, the stored format and the scorer."""
