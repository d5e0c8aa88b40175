"""Compiler passes; `pipeline` lists them."""
