from runtime.fixtures import any_gpu, cold_cache, compilations, stub  # noqa: F401
