"""Kernels for NVIDIA GPUs, with a thread or a thread block for each item."""
