from runtime.fixtures import cold_cache, compilations, stub  # noqa: F401
