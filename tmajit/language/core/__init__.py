"""What every function of the language stands on: the tracer, tiles, and the type rules."""
