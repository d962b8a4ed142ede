"""The general launchers equal brute force for any sizes, on a fixed few kernels."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ocnn._backends import TritonBackend
from ocnn._operands import NO_ACTIVATION, RELU, Epilogue, KernelMap, Problem
from ocnn._runtime import gpu_of
from ocnn._tuner.candidates import default_config
from tests.conv.oracle import dtype_of
from tests.kernels.tables import brute_force
from tests.kernels.test_candidates import HOPPER
from tests.kernels.test_launchers import DENSE, operands
from tests.tolerances import assert_close

general_launcher = pytest.importorskip("ocnn._designs.plain._triton.launchers").general_launcher


def launch(job, *epilogue):
    result = general_launcher(job.problem, gpu_of(job.device), default_config)(*job.args, *epilogue)
    assert result.is_contiguous() and result.data_ptr() % 16 == 0
    return result


def products(backend, kernel_map, x, weights, bias, grad):
    return (
        launch(backend.convolve_job(x, weights, bias, kernel_map, False)),
        launch(backend.convolve_job(grad, weights, None, kernel_map, True)),
        launch(backend.weight_grad_job(x, grad, kernel_map)),
    )


@pytest.mark.triton
@pytest.mark.parametrize("rows, taps, c_in, c_out", [(141, 5, 3, 20), (1100, 2, 72, 65)])
def test_all_three_products(rows, taps, c_in, c_out, precision, triton_device):
    sizes = rows, 77, taps, c_in, c_out
    kernel_map, x, w, grad = operands(triton_device, dtype_of(precision), *sizes)
    bias = torch.randn(c_out, device=triton_device)
    out, grad_x, grad_w = brute_force(kernel_map.table, x, w, grad)
    found = products(DENSE, kernel_map, x, w, bias, grad)
    for got, want in zip(found, (out + bias.cpu(), grad_x, grad_w), strict=True):
        assert_close(got, want, precision)
    assert [got.dtype for got in found] == [x.dtype, x.dtype, torch.float32]


@pytest.mark.triton
def test_depthwise(precision, triton_device):
    kernel_map, x, w, grad = operands(triton_device, dtype_of(precision), 90, 77, 4, 11, 11)
    w, bias = w[:, :1].contiguous(), torch.randn(11, device=triton_device)
    out, grad_x, grad_w = brute_force(kernel_map.table, x, w[:, 0].diag_embed(), grad)
    wanted = out + bias.cpu(), grad_x, grad_w.diagonal(dim1=1, dim2=2)[:, None]
    found = products(TritonBackend(depthwise=True), kernel_map, x, w, bias, grad)
    for got, want in zip(found, wanted, strict=True):
        assert_close(got, want, precision)


@pytest.mark.triton
def test_pointwise_keeps_its_dtype_under_autocast(precision, triton_device):
    _, x, w, grad = operands(triton_device, dtype_of(precision), 50, 50, 2, 7, 20)
    bias = torch.randn(20, device=triton_device)
    with torch.autocast(triton_device.type, torch.bfloat16):
        found = products(DENSE, KernelMap.identity(50), x, w[0], bias, grad)
    x, w, grad = x.double(), w[0].double(), grad.double()
    for got, want in zip(found, (x @ w + bias, grad @ w.T, x.T @ grad), strict=True):
        assert_close(got, want, precision)


@pytest.mark.triton
@pytest.mark.parametrize("has_residual, activation", [(True, RELU), (False, NO_ACTIVATION)])
def test_an_epilogue(has_residual, activation, precision, triton_device):
    kernel_map, x, w, residual = operands(triton_device, dtype_of(precision), 60, 50, 3, 8, 13)
    gamma, beta, mean, variance = (torch.rand(4, 13, device=triton_device) + 0.5).to(x.dtype)
    epilogue = Epilogue(gamma, beta, mean, variance, residual, 0.1, has_residual, activation)
    got = launch(DENSE.convolve_job(x, w, None, kernel_map, False), epilogue)
    out = brute_force(kernel_map.table, x, w, residual)[0].to(triton_device)
    want = (out - mean) / (variance.double() + 0.1).sqrt() * gamma + beta
    assert_close(got, (want + residual).relu() if has_residual else want, precision)


@settings(max_examples=15)
@given(
    op=st.sampled_from(["forward", "adjoint", "weight_grad"]),
    sizes=st.tuples(st.integers(2, 31), st.integers(1, 600), st.integers(1, 600)),
    precision=st.sampled_from(["float16", "tf32", "float32"]),
)
def test_every_layer_needs_the_same_kernels(op, sizes, precision):
    one, other = Problem(op, precision, *sizes), Problem("forward", precision, 27, 32, 32)
    kernels = [set(general_launcher(p, HOPPER, default_config).kernels) for p in (one, other)]
    assert kernels[0] == kernels[1]
