"""Random tensors, and what each layer gives by dense operators in float64."""

import itertools
import math

import torch

import ocnn.minkowski as ME
from tests.conv.oracle import dtype_of
from tests.tolerances import assert_close, assert_each_close
from tests.voxels import dense


def random_tensor(
    axes=3, stride=1, channels=3, rows=40, side=5, dtype=torch.float64, device="cpu", beside=None
):
    """Two samples around zero, in a random order of rows."""
    cells = torch.ones(2, *[side] * axes).nonzero()
    coordinates = cells[torch.randperm(len(cells))[: min(rows, len(cells) * 2 // 3)]]
    coordinates[:, 1:] = (coordinates[:, 1:] - side // 2) * torch.tensor(stride)
    features = torch.randn(len(coordinates), channels).to(device, dtype).requires_grad_()
    manager = None if beside is None else beside.coordinate_manager
    return ME.SparseTensor(features, coordinates.int(), stride, coordinate_manager=manager)


def cells_of(x, origin):
    """The place of each row in a grid that starts at the cell `origin`."""
    sample, *cells = x.C.cpu().long().unbind(1)
    axes = zip(cells, x.tensor_stride, origin, strict=True)
    return sample, *(cell // stride - first for cell, stride, first in axes)


def to_grid(features, x, origin, shape):
    grid = features.new_zeros(2, *shape, features.shape[1])
    return grid.index_put(cells_of(x, origin), features).movedim(-1, 1)


def exact(tensors):
    return [tensor.detach().cpu().double().requires_grad_() for tensor in tensors]


def check_gradients(got, want, operands, exact_operands, precision=torch.float64):
    assert got.dtype == dtype_of(precision)
    assert_close(got, want, precision)
    grad = torch.randn_like(got)
    wanted = torch.autograd.grad(want, exact_operands, grad.cpu().double())
    assert_each_close(torch.autograd.grad(got, operands, grad), wanted, precision)


def dense_kernel(layer, kernel):
    """(in, out, *size), from the rule that the first axis runs fastest."""
    generator = layer.kernel_generator
    size = generator.kernel_size
    if isinstance(layer, ME.MinkowskiChannelwiseConvolution):
        kernel = torch.diag_embed(kernel)
    taps = [tap[::-1] for tap in itertools.product(*map(range, size[::-1]))]
    if generator.region_type == ME.RegionType.HYPER_CROSS:
        taps = [centre := tuple(k // 2 for k in size)]
        for axis, r in enumerate(centre):
            steps = *range(1, r + 1), *range(-r, 0)
            taps += [(*centre[:axis], r + step, *centre[axis + 1 :]) for step in steps]
    kernel = kernel.reshape(len(taps), *kernel.shape[-2:])
    box = kernel.new_zeros(*size, *kernel.shape[1:])
    return box.index_put(tuple(torch.tensor(taps).T), kernel).movedim((-2, -1), (0, 1))


def check_layer(layer, x, target=None, precision=torch.float64):
    """Compares the voxels, the output and every gradient with the dense operator."""
    layer.to(x.device, torch.promote_types(dtype_of(precision), torch.float32))
    out, name, generator = layer(x, target), type(layer).__name__, layer.kernel_generator
    size, stride, dilation = (
        generator.kernel_size,
        generator.kernel_stride,
        generator.kernel_dilation,
    )
    padding = [k // 2 * d if k % 2 else 0 for k, d in zip(size, dilation, strict=True)]
    if "Pool" in name and size == stride:
        padding, dilation = [0] * x.D, [1] * x.D
    operands = [x.F, *layer.parameters()]
    exact_operands = features, *parameters = exact(operands)

    # The grid starts at a coarse cell, and leaves room for all that the kernel reaches.
    far = int((x.C[:, 1:].cpu() // torch.tensor(x.tensor_stride)).abs().max()) + 1
    reach = [0 if layer.is_transpose else (k - 1) * d for k, d in zip(size, dilation, strict=True)]
    steps = [1] * x.D if layer.is_transpose else stride
    origin = [-math.ceil((far + r) / s) * s for r, s in zip(reach, steps, strict=True)]
    shape = [-2 * first + r + s for first, r, s in zip(origin, reach, steps, strict=True)]
    grid = to_grid(features, x, origin, shape)
    mask = to_grid(torch.ones_like(features[:, :1]), x, origin, shape).detach()
    if parameters:
        weight = dense_kernel(layer, parameters[0])
    else:
        eye = torch.eye(x.shape[1]).double()
        weight = eye[(..., *[None] * x.D)].expand(-1, -1, *size)
    support = weight.detach().abs().sum((0, 1), keepdim=True)

    if layer.is_transpose:
        out_origin = [o * s - p for o, s, p in zip(origin, stride, padding, strict=True)]
        want, fed = (
            dense.conv_transpose(*pair, stride, dilation)
            for pair in ((grid, weight), (mask, support))
        )
        out_stride = [t // s for t, s in zip(x.tensor_stride, stride, strict=True)]
    else:
        out_origin = [o // s for o, s in zip(origin, stride, strict=True)]
        fed = dense.conv(mask, support, stride, padding, dilation)
        if parameters:
            want = dense.conv(grid, weight.transpose(0, 1), stride, padding, dilation)
        else:
            want, _ = dense.pooled(name[9:12], grid, mask, size, stride, padding, dilation)
        out_stride = [t * s for t, s in zip(x.tensor_stride, stride, strict=True)]

    assert out.tensor_stride == out_stride and out.C.dtype == torch.int32
    cells = cells_of(out, out_origin)
    found = torch.stack(cells, 1).tolist()
    if target is not None:
        assert out.C.equal(target.C)
    elif layer._expands or (layer.is_transpose and max(stride) > 1):
        assert sorted(found) == fed[:, 0].nonzero().tolist()
    elif max(stride) == 1:
        assert out.C.equal(x.C) and out.coordinate_map_key == x.coordinate_map_key
    else:
        parents = x.C.cpu() // torch.tensor([1, *out_stride]) * torch.tensor([1, *out_stride])
        assert sorted(out.C.tolist()) == parents.unique(dim=0).tolist()

    # A given row may lie outside all that the input reaches.
    start = [min(0, int(cell.min())) for cell in cells[1:]]
    shape = [int(cell.max()) + 1 - first for cell, first in zip(cells[1:], start, strict=True)]
    shifted = cells[0], *(cell - first for cell, first in zip(cells[1:], start, strict=True))
    want = dense.cropped(want, start, shape).movedim(1, -1)[shifted]
    want = want + parameters[1] if len(parameters) > 1 else want
    got = out.F
    if "Max" in name:  # The lowest float would hide every error.
        is_empty = want == torch.finfo(want.dtype).min
        assert (got == torch.finfo(got.dtype).min).cpu().equal(is_empty)
        got, want = got.where(~is_empty.to(got.device), 0), want.where(~is_empty, 0)
    check_gradients(got, want, operands, exact_operands, precision)
    return out
