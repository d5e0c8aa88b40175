"""The SSA IR: types, ops, layouts, targets, and its verifier, printer and parser."""
