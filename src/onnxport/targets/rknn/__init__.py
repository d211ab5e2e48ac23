"""Rockchip's NPUs as a target, through rknn-toolkit2."""
