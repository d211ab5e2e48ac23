"""Google's LiteRT, formerly TensorFlow Lite, as a target. onnxport writes the .tflite itself."""
