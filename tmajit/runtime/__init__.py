"""From a call to a launch: arrays, arguments, launch, cache, tuning and bundles, each built on those before it."""
