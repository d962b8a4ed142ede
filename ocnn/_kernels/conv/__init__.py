"""The convolution's kernels, plans and launchers, which are everything that the tuner times."""
