"""Tencent's ncnn as a target, through its converter pnnx."""
