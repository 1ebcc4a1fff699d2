"""Triton kernels. Triton compiles each for the chosen card, and NumPy runs the compiler's IR.

Triton's own interpreter runs a kernel's Python instead. It has Python's rules for types and no
arithmetic in bfloat16, and it patches ``triton.language`` for all threads while it runs.
"""
