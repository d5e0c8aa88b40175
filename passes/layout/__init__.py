"""Which thread holds which element, and how tiles move between threads."""
