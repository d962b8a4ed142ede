"""Batch norm in training, with a residual and an activation, over a (rows, channels) matrix.

Each direction takes two passes. In the first, each program sums its share of the rows for a block
of channels. The last program of that block to finish adds up these partial sums in a fixed order,
so the bits repeat, and leaves a few coefficients for each channel. The second pass then only
streams: it applies them, starting from the end of the matrix, which is still in the L2 cache.

The matrix may end in padding. The number of true rows is then read from the device, and the padding
enters no sum and is written as zeros. Channel counts are not constants, so one compilation serves a
whole network.

With `repeats`, the result is that of the matrix `y[index]`, held once for each row of `y`. A row is
weighted by how often the index names it, and its gradient is the sum over those places. Otherwise
`repeats` is the constant None, and the weights are compiled away.
"""

from ocnn._kernels.norm.given import given_sums_kernels
from ocnn._kernels.norm.launcher import NormLauncher, norm_launcher
