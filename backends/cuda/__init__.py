"""The CUDA driver and NVIDIA's assembler. Nothing here loads the driver until a GPU is asked for."""

from tmajit.backends.cuda.driver import available

__all__ = ["available"]
