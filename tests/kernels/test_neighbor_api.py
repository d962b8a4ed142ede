"""The functions of ocnn.nn.kernels, which take the caller's own table."""

import pytest
import torch

from ocnn.nn import kernels
from ocnn.nn.octree_conv_t import octree_conv_triton
from tests.conv.oracle import make_octree
from tests.kernels.tables import brute_force, random_table
from tests.tolerances import assert_close


@pytest.fixture(params=["pytorch", pytest.param("triton", marks=pytest.mark.triton)])
def device(request, triton_device):
    return triton_device if request.param == "triton" else torch.device("cpu")


def operands(table, sources, device="cpu"):
    shapes = (sources, 7), (5, table.shape[1], 7), (5,), (len(table), 5)
    return *(torch.randn(shape, device=device) for shape in shapes), table.to(device)


@pytest.mark.parametrize("suffix", ["", "_splitk"])
@pytest.mark.parametrize("symmetric", [True, False])
def test_forward_backward_and_autograd_forms(symmetric, suffix, device):
    table = make_octree((30,), 2).get_neigh(2, "331") if symmetric else random_table(50, 64, 9)
    x, w, bias, grad, table = operands(table, 64, device)
    out, grad_x, grad_w = brute_force(table, x, w.permute(1, 2, 0), grad)
    want = out + bias.cpu(), grad_x, grad_w.permute(2, 0, 1), grad.double().sum(0)

    forward = getattr(kernels, f"conv_fwd_implicit_gemm{suffix}")
    backward = getattr(kernels, f"conv_bwd_implicit_gemm{suffix}")
    direct = forward(x, w, bias, table), *backward(grad, x, w, bias, table, (True,) * 3)
    inputs = [t.requires_grad_() for t in (x, w, bias)]
    out = octree_conv_triton(*inputs, table)
    through_autograd = out, *torch.autograd.grad(out, inputs, grad)
    for got, wanted in zip(direct + through_autograd, want * 2, strict=True):
        assert_close(got, wanted)
    assert backward(grad, x, w, None, table, (False, False, True)) == (None, None, None)


def test_a_table_edited_in_place_is_read_again():
    x, w, _, _, table = operands(random_table(20, 20, 3), 20)
    assert kernels.conv_fwd_implicit_gemm(x, w, None, table).any()
    assert not kernels.conv_fwd_implicit_gemm(x, w, None, table.fill_(-1)).any()


@pytest.mark.triton
def test_a_repeated_row_works_forward_and_is_refused_backward(triton_device):
    x, w, _, grad, table = operands(torch.zeros(4, 3, dtype=torch.int64), 4, triton_device)
    want = brute_force(table, x, w.permute(1, 2, 0), grad)[0]
    assert_close(kernels.conv_fwd_implicit_gemm(x, w, None, table), want)
    with pytest.raises(ValueError, match="names a row twice"):
        kernels.conv_bwd_implicit_gemm(grad, x, w, None, table, (True, False, False))


def test_bad_operands_are_refused_before_any_launch():
    x, w, bias, grad, table = operands(torch.arange(20).view(20, 1).repeat(1, 3), 20)
    for arguments, words in [
        ((x[:10], w, bias, table), "names row 19, but input has 10 rows"),
        ((x, w[:, :2], bias, table), r"weight \(out, taps, in\)"),
        ((x, w, bias[:2], table), r"bias \(out,\)"),
        ((x, w.to("meta"), bias, table), "weight is on meta"),
        ((x, w, bias, table.float()), "cast it to int32 or int64"),
        ((x.numpy(), w, bias, table), "input must be a tensor"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            kernels.conv_fwd_implicit_gemm(*arguments)
    with pytest.raises(ValueError, match="grad_output must have shape"):
        kernels.conv_bwd_implicit_gemm(grad[:5], x, w, bias, table, (True,) * 3)
