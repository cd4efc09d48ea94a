"""Kernels for CPUs, in which the lanes are those of SIMD vectors."""
