"""The launcher: a host program and its device programs, as native code and as C."""
