"""IR to LLVM IR as text, and LLVM IR to PTX."""
