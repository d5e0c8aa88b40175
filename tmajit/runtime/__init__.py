"""Arguments, launches, the cache, tuning and bundles."""
