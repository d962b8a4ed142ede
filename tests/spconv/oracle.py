"""Random sparse tensors, and what each layer gives by PyTorch's dense operators in float64."""

import itertools

import torch
import torch.nn.functional as F

from ocnn import spconv
from tests.conv.oracle import dtype_of
from tests.tolerances import assert_close, assert_each_close


def random_tensor(shape, channels=3, rows=40, duplicates=0, dtype=torch.float64, device="cpu"):
    """Two samples, in a random order of rows."""
    cells = torch.ones(2, *shape).nonzero()
    indices = cells[torch.randperm(len(cells))[:rows]]
    indices = torch.cat([indices, indices[torch.randint(min(3, len(indices)), (duplicates,))]])
    indices = indices[torch.randperm(len(indices))].int().to(device)
    features = torch.randn(len(indices), channels).to(device, dtype).requires_grad_()
    return spconv.SparseConvTensor(features, indices, shape, 2)


def to_grid(features, x):
    """The means of the rows at the indices of `x`, with the channels first."""
    where = tuple(x.indices.cpu().long().T)
    zeros = features.new_zeros(x.batch_size, *x.spatial_shape, features.shape[1])
    sums = zeros.index_put(where, features, accumulate=True)
    counts = zeros.index_put(where, torch.ones_like(features), accumulate=True)
    return (sums / counts.clamp(min=1)).movedim(-1, 1)


def dense(layer, grid, weight, bias=None, inverted=None):
    """`inverted` is the layer whose key an inverse layer has."""
    axes, given = layer.ndim, inverted or layer
    stride, padding, dilation = given.stride, given.padding, given.dilation
    if max(layer.kernel_size) == 1 and (layer.subm or max(layer.stride) == 1):
        weight = weight.reshape(layer.in_channels, -1).T.reshape(weight.shape)
    if layer.subm:
        return getattr(F, f"conv{axes}d")(grid, weight.movedim(-1, 1), bias, 1, "same", dilation)
    if not (layer.inverse or layer.transposed):
        convolve = getattr(F, f"conv{axes}d")
        return convolve(grid, weight.movedim(-1, 1), bias, stride, padding, dilation)
    transpose = getattr(F, f"conv_transpose{axes}d")
    if layer.inverse:  # It also reaches the planes that the inverted layer dropped.
        grid = F.pad(grid, (0, 1) * axes)
    return transpose(grid, weight.movedim(-1, 0), bias, stride, padding, 0, 1, dilation)


def pooled(layer, grid, mask):
    """The maxima or means over the active cells, and how many those are."""
    padding = [side for side in reversed(layer.padding) for _ in range(2)]
    grid, mask = F.pad(grid, padding), F.pad(mask, padding)
    for axis, (size, stride, step) in enumerate(
        zip(layer.kernel_size, layer.stride, layer.dilation, strict=True), 2
    ):
        grid, mask = (
            t.unfold(axis, (size - 1) * step + 1, stride)[..., ::step] for t in (grid, mask)
        )
    grid, mask = grid.flatten(-layer.ndim), mask.flatten(-layer.ndim)
    if "Max" in type(layer).__name__:
        return grid.where(mask > 0, -torch.inf).amax(-1), mask.sum(-1)
    return grid.sum(-1) / mask.sum(-1).clamp(min=1), mask.sum(-1)


def check_layer(layer, x, precision=torch.float64, inverted=None):
    """Compares the active voxels, the output and every gradient with the dense operator."""
    layer.to(x.features.device, torch.promote_types(dtype_of(precision), torch.float32))
    operands = [x.features, *layer.parameters()]
    exact = features, *parameters = [t.detach().cpu().double().requires_grad_() for t in operands]
    out, grid, mask = layer(x), to_grid(features, x), to_grid(torch.ones_like(features), x)
    if parameters:
        want = dense(layer, grid, *parameters, inverted=inverted)
        reached = dense(layer, mask, torch.ones_like(parameters[0]), inverted=inverted)
    else:
        want, reached = pooled(layer, grid, mask)

    if layer.subm or (parameters and layer.conv1x1 and not layer.inverse):
        assert out.indices is x.indices and out.spatial_shape == x.spatial_shape
    elif not layer.inverse:
        assert out.indices.tolist() == reached[:, 0].nonzero().tolist()
        assert out.spatial_shape == list(want.shape[2:])
    want = want.movedim(1, -1)[tuple(out.indices.cpu().long().T)]
    assert (out.features.dtype, out.indices.dtype) == (dtype_of(precision), torch.int32)
    assert_close(out.features, want, precision)
    grad = torch.randn_like(out.features)
    got = torch.autograd.grad(out.features, operands, grad)
    assert_each_close(got, torch.autograd.grad(want, exact, grad.cpu().double()), precision)
    return out


def check_with_inverse(layer, x, precision=torch.float64):
    layer.indice_key = "key"
    out = check_layer(layer, x, precision)
    out = out.replace_feature(torch.randn_like(out.features).requires_grad_())
    kind = getattr(spconv, f"SparseInverseConv{layer.ndim}d")
    inverse = kind(out.features.shape[1], x.features.shape[1], layer.kernel_size, "key")
    back = check_layer(inverse, out, precision, inverted=layer)
    assert back.indices is x.indices and back.spatial_shape == x.spatial_shape


def table_by_brute_force(sources, targets, window):
    row_of = {tuple(cell): row for row, cell in enumerate(sources.tolist())}
    taps = list(itertools.product(*map(range, window.size)))

    def read(sample, cell, tap):
        axes = zip(cell, tap, window.axes, strict=True)
        return sample, *(c * stride - pad + t * step for c, t, (_, stride, pad, step) in axes)

    return [[row_of.get(read(b, cell, tap), -1) for tap in taps] for b, *cell in targets.tolist()]
