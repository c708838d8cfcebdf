def cache_budget(memory_limit: int, on_gpu: bool) -> int:
    """The bytes that a worker's plans may take, and its kernels too. A GPU needs a plan for every bucket."""
    return min(2**29 if on_gpu else 2**28, max(2**25, memory_limit // 4))
