"""Records what a trace reads from Python, so that each call can check that it is unchanged."""
