"""Kernels that torch has only for CUDA, or builds differently there."""
