"""A direct launch hands the driver the very parameters that Triton compiled the kernel for."""

import ctypes
import re
import struct
import threading

import pytest
import torch

from ocnn._backend import Gpu
from ocnn._cuda_driver import block_writer

SIGNATURE = "*fp16", "i32", ("*i32", "fp32"), "i64"
LAYOUT = [(0, 8), (8, 4), (16, 8), (24, 4), (32, 8), (40, 8)]  # with a scratch pointer


def test_a_block_holds_the_grid_and_then_each_argument_aligned():
    a, b, memory = torch.ones(3), torch.ones(3)[1:], ctypes.create_string_buffer(b"?" * 200)
    block_writer(SIGNATURE, LAYOUT, 128, 4096)(memory, 77, 2**40, a, True, (b, 0.5), -(2**35))
    assert struct.unpack_from("<7I4x2QI4xQ", memory) == (77, 1, 1, 128, 1, 1, 4096, 2**40, 0, 0, 48)
    arguments = struct.unpack_from("<Qi4xQf4xqQ", memory, 64)
    assert arguments == (a.data_ptr(), 1, b.data_ptr(), 0.5, -(2**35), 0)


@pytest.mark.parametrize(
    "layout", [[], LAYOUT[:4], [*LAYOUT[:5], (40, 4)], [(0, 8), (8, 8), *LAYOUT[2:]]]
)
def test_any_other_layout_is_left_to_triton(layout):
    assert block_writer(SIGNATURE, layout, 128, 0) is None


def test_the_installed_triton_lays_parameters_out_as_we_do():
    pytest.importorskip("triton")
    from ocnn.nn.kernels._triton.split_k import SumPartials

    kernel = SumPartials(torch.float16, 8, norm_dtype=torch.float32).kernel
    compiled = kernel.compile(Gpu("H100", "nvidia", "sm_90", 227 * 1024, 132))
    if "ptx" not in compiled.asm:
        pytest.skip("TRITON_STORE_BINARY_ONLY drops the PTX")
    layout, end = [], 0
    for bits in re.findall(r"\.param \.[a-z](\d+) ", compiled.asm["ptx"]):
        size = int(bits) // 8
        layout.append((end + -end % size, size))
        end = sum(layout[-1])
    assert block_writer(kernel.signature, layout, 128, 0)


@pytest.mark.gpu
@pytest.mark.skipif(torch.version.hip is not None, reason="needs an NVIDIA GPU")
def test_launches_go_straight_to_the_driver_and_work_from_new_threads():
    import triton

    from ocnn._launch import probe_kernel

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
