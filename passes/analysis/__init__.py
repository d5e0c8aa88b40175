"""What is true of a kernel. Nothing here changes one."""
