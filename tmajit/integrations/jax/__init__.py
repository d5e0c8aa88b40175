"""Kernels under `jax.jit`, `jax.grad` and `jax.vmap`."""
