"""tmajit: a JIT compiler for NVIDIA tile kernels."""
