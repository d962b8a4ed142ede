"""A direct launch hands the driver the very parameters that Triton compiled the kernel for."""

import ctypes
import re
import struct
import threading
from types import SimpleNamespace

import pytest
import torch

from ocnn._runtime import Gpu, TensorMap, cuda_driver

SIGNATURE = "*fp16", "i32", ("*i32", "fp32"), "i64"
LAYOUT = [(0, 8), (8, 4), (16, 8), (24, 4), (32, 8), (40, 8)]  # with a scratch pointer


def launcher(monkeypatch, signature, layout):
    """On a driver that reports this layout, and whose launch returns what it was given."""

    def parameter_info(function, index, offset, size):
        if index.value >= len(layout):
            return 1
        offset._obj.value, size._obj.value = layout[index.value]
        return 0

    def launch(config, function, parameters, extra):
        assert (function.value, parameters, extra[0], extra[2], extra[4]) == (5, None, 1, 2, None)
        size = ctypes.c_size_t.from_address(extra[3]).value
        return config.raw[:56], ctypes.string_at(extra[1], size)

    def encode(target, element, rank, address, sizes, strides, block, steps, *modes):
        fields = element, rank, address.value, *sizes, strides[0], *block, *steps, *modes
        ctypes.memmove(target, struct.pack("<14Q", *fields), 112)
        return target.value % 64 or sizes[1] == 13

    driver = SimpleNamespace(
        cuFuncGetParamInfo=parameter_info, cuLaunchKernelEx=launch, cuTensorMapEncodeTiled=encode
    )
    monkeypatch.setattr(cuda_driver, "_driver", lambda: driver)
    return cuda_driver.direct_launcher(5, signature, 128, 4096)


def test_the_driver_gets_the_grid_and_each_argument_aligned(monkeypatch):
    a, b = torch.ones(3), torch.ones(3)[1:]
    launch = launcher(monkeypatch, SIGNATURE, LAYOUT)
    config, arguments = launch(77, 2**40, (a, True, (b, 0.5), -(2**35)))
    assert struct.unpack("<7I4x2QI4x", config) == (77, 1, 1, 128, 1, 1, 4096, 2**40, 0, 0)
    want = a.data_ptr(), 1, b.data_ptr(), 0.5, -(2**35), 0
    assert struct.unpack("<Qi4xQf4xqQ", arguments) == want


def test_a_tensor_map_goes_where_the_driver_says_with_its_shape_behind_it(monkeypatch):
    layout = [(0, 8), (48, 128), (176, 4), (180, 4), (184, 8), (192, 8)]
    launch = launcher(monkeypatch, ("*fp16", TensorMap(torch.bfloat16, 96, 32)), layout)
    matrix = torch.ones(500, 32, dtype=torch.bfloat16)
    _, *fields = struct.unpack("<Q40x14Q16x2i2q", launch(1, 0, (matrix, matrix))[1])
    encoded = [9, 2, matrix.data_ptr(), 32, 500, 64, 32, 96, 1, 1, 0, 2, 2, 0]
    assert fields == [*encoded, 500, 32, 32, 1]
    # If the driver refuses the map, nothing is launched, and Triton's launcher takes over.
    assert launch(1, 0, (matrix, matrix[:13])) == -1


@pytest.mark.parametrize(
    "layout", [[], LAYOUT[:4], [*LAYOUT[:5], (40, 4)], [(0, 8), (8, 8), *LAYOUT[2:]]]
)
def test_any_other_layout_is_left_to_triton(layout, monkeypatch):
    assert launcher(monkeypatch, SIGNATURE, layout) is None


def test_the_installed_triton_lays_parameters_out_as_we_do(monkeypatch):
    pytest.importorskip("triton")
    from ocnn._designs.plain._triton.split_k import SumPartials

    kernel = SumPartials(torch.float16, 8, norm_dtype=torch.float32).kernel
    compiled = kernel.compile(Gpu("H100", "nvidia", "sm_90", 227 * 1024, 132))
    if "ptx" not in compiled.asm:
        pytest.skip("TRITON_STORE_BINARY_ONLY drops the PTX")
    layout, end = [], 0
    for bits in re.findall(r"\.param \.[a-z](\d+) ", compiled.asm["ptx"]):
        size = int(bits) // 8
        layout.append((end + -end % size, size))
        end = sum(layout[-1])
    assert launcher(monkeypatch, kernel.signature, layout)


@pytest.mark.gpu
@pytest.mark.skipif(torch.version.hip is not None, reason="needs an NVIDIA GPU")
def test_launches_go_straight_to_the_driver_and_work_from_new_threads():
    import triton

    from ocnn._runtime.probe import probe_kernel

    outs, through_triton = torch.zeros(9, 4, dtype=torch.int32, device="cuda").unbind(), []
    triton.knobs.runtime.launch_enter_hook.add(through_triton.append)
    try:
        probe_kernel()(1, outs[8], (8, 199))
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(through_triton.append)
    assert not through_triton

    def launch(i):
        for turn in range(200):
            probe_kernel()(1, outs[i], (i, turn))

    threads = [threading.Thread(target=launch, args=(i,)) for i in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [int(out[0]) for out in outs] == list(range(199, 208))
