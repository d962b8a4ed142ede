from tests.kernels.fake_gpu import own_cache, world  # noqa: F401
