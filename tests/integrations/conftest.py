from runtime.fixtures import any_gpu, cold_cache, compilations, cuda, cuda_on_stub, stub  # noqa: F401
