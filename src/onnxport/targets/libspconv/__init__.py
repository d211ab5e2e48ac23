"""NVIDIA's sparse convolution library as a target."""
