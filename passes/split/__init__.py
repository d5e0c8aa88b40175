"""Cuts a long loop into parts that run on different blocks, and joins them in a second launch."""
