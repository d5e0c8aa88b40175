"""Between tracing and compiling: asks the model for a call's constants, clusters and splits."""
