"""Every octree kernel compiles for each family of GPUs, none of which has to be present."""

import pytest
import torch

from ocnn._runtime import Gpu

pytest.importorskip("triton")

from ocnn.octree._triton import levels, neighbors, search, signals

GPUS = [
    Gpu("A100", "nvidia", "sm_80", 163 * 1024, 108),
    Gpu("H100", "nvidia", "sm_90", 227 * 1024, 132),
    Gpu("MI300X", "amd", "gfx942", 64 * 1024, 304, 64),
]
KERNELS = {
    "encode": levels.encode_kernel(torch.float32, torch.float32),
    "encode 64-bit": levels.encode_kernel(torch.float64, torch.int64),
    "count": levels.count_kernel(),
    "write": levels.write_kernel(),
    "mean": signals.mean_kernel(torch.float32),
    "mean 64-bit": signals.mean_kernel(torch.float64),
    "input": signals.input_kernel(),
    "table": neighbors.table_kernel(),
    "key": search.key_kernel(),
    "point": search.point_kernel(torch.float32),
    "point 64-bit": search.point_kernel(torch.int64),
}


@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.architecture)
@pytest.mark.parametrize("name", KERNELS)
def test_kernel_compiles_and_fits(name, gpu):
    assert KERNELS[name].compile(gpu).metadata.shared <= gpu.shared_memory
