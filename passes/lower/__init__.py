"""From a scheduled kernel to the ops that the backend emits."""
