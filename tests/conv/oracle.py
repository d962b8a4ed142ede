"""What a convolution layer must compute, from dense torch operators in float64."""

import torch
import torch.nn.functional as F

from ocnn.nn import OctreeDeconv, OctreeDeconvK2, OctreeDWConv
from ocnn.octree import Octree, Points
from tests.tolerances import assert_close


def make_octree(points=(150, 60), depth=4, device="cpu", seed=0):
    """Random clouds that reach the walls, one sample for each entry of `points`."""
    generator = torch.Generator().manual_seed(seed)
    xyz = torch.rand(sum(points), 3, generator=generator) * 2 - 1
    ids = torch.repeat_interleave(torch.tensor(points))
    octree = Octree(depth, min(2, depth - 1), batch_size=len(points))
    octree.build_octree(Points(xyz, batch_id=ids, batch_size=len(points)))
    return octree.to(device)


def dtype_of(precision):
    return torch.float32 if precision == "tf32" else precision


def features(layer, octree, depth, dtype=torch.float32):
    rows = int((octree.nnum_nempty if layer.nempty else octree.nnum)[depth])
    return torch.randn(rows, layer.in_channels).to(octree.device, dtype).requires_grad_()


def dense(layer, octree, depth, x, weights, bias=None, dilation=(1, 1, 1)):
    """`layer`'s output for these operands, on the CPU in float64."""
    octree, nempty, stride = octree.cpu(), layer.nempty, layer.stride
    x, weights = x.cpu().double(), weights.cpu().double()
    bias = None if bias is None else bias.cpu().double()
    *xyz, sample = octree.xyzb(depth, nempty)
    transposed = isinstance(layer, OctreeDeconv | OctreeDeconvK2)
    if transposed and stride == 2:
        x = x if nempty else x * (octree.children[depth] >= 0)[:, None]
    grid = x.new_zeros(octree.batch_size, *[2**depth] * 3, x.shape[1])
    grid = grid.index_put((sample, *xyz), x).permute(0, 4, 1, 2, 3)
    kernel = weights.reshape(*layer.kernel_size, *weights.shape[1:]).permute(4, 3, 0, 1, 2)
    # How many cells each axis reaches down, and up.
    axes = list(zip(layer.kernel_size, dilation, strict=True))
    before = [(size - 1) // 2 * step for size, step in axes]
    after = [size // 2 * step for size, step in axes]
    if transposed:
        depth += stride - 1
        grid = F.conv_transpose3d(F.pad(grid, (0, 1) * 3), kernel, bias, stride, dilation=dilation)
        grid = grid[:, :, before[0] :, before[1] :, before[2] :]
    else:
        depth -= stride - 1
        groups = x.shape[1] if isinstance(layer, OctreeDWConv) else 1
        padding = [side for axis in (2, 1, 0) for side in (before[axis], after[axis])]
        grid = F.conv3d(F.pad(grid, padding), kernel, bias, stride, 0, dilation, groups)
    *xyz, sample = octree.xyzb(depth, nempty)
    out = grid.permute(0, 2, 3, 4, 1)[(sample, *xyz)]
    if stride == 2 and not nempty and not transposed:
        out = out * (octree.children[depth] >= 0)[:, None]
    return out


def check_layer(layer, octree, depth, precision=torch.float32, x=None, dilation=(1, 1, 1)):
    """Compares the output and every gradient with the dense operator."""
    layer.to(octree.device)
    if layer.bias is not None:
        torch.nn.init.normal_(layer.bias)
    x = features(layer, octree, depth, dtype_of(precision)) if x is None else x
    operands = [x, *layer.parameters()]
    exact = [t.detach().cpu().double().requires_grad_() for t in operands]
    got, want = layer(x, octree, depth), dense(layer, octree, depth, *exact, dilation=dilation)
    assert got.dtype == dtype_of(precision)
    assert_close(got, want, precision)

    grad = torch.randn(got.shape[::-1]).to(got).t()  # not contiguous
    got_grads = torch.autograd.grad(got, operands, grad)
    want_grads = torch.autograd.grad(want, exact, grad.cpu().double())
    for operand, got_grad, want_grad in zip(operands, got_grads, want_grads, strict=True):
        assert got_grad.dtype == operand.dtype
        assert_close(got_grad, want_grad, precision)
