"""Backends: PTX emission, the CUDA driver, the simulator and the numpy reference."""
