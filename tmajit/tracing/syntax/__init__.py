"""From a function to one whose control flow is calls of `control_flow.hooks`."""
