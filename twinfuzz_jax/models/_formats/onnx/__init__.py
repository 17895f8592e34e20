"""ONNX files, translated into the operators that PyTorch models run on."""
