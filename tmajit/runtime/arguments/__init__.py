"""A kernel's parameters, and one call's arguments, checked and classified."""
