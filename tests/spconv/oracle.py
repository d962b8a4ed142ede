"""Random sparse tensors, and what each layer gives by PyTorch's dense operators in float64."""

import torch

from ocnn import spconv
from tests.conv.oracle import dtype_of
from tests.tolerances import assert_close, assert_each_close
from tests.voxels import dense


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


def convolved(layer, grid, weight, bias=None, inverted=None, shape=None):
    """`inverted` is the layer whose key an inverse layer has, and `shape` that layer's input's."""
    given = inverted or layer
    size, stride, padding, dilation = given.kernel_size, given.stride, given.padding, given.dilation
    if max(size) == 1 and (layer.subm or max(layer.stride) == 1):
        weight = weight.reshape(layer.in_channels, -1).T.reshape(weight.shape)
    if layer.subm:
        stride, padding = (
            [1] * layer.ndim,
            [k // 2 * d for k, d in zip(size, dilation, strict=True)],
        )
    if layer.transposed:  # Its size takes no account of the dilation.
        axes = zip(grid.shape[2:], size, stride, padding, layer.output_padding, strict=True)
        shape = [(n - 1) * s - 2 * p + k + extra for n, k, s, p, extra in axes]
    if layer.inverse or layer.transposed:
        out = dense.conv_transpose(grid, weight.movedim(-1, 0), stride, dilation)
        out = dense.cropped(out, padding, shape)
    else:
        out = dense.conv(grid, weight.movedim(-1, 1), stride, padding, dilation)
    return out if bias is None else out + bias[(..., *[None] * layer.ndim)]


def check_layer(layer, x, precision=torch.float64, inverted=None):
    """Compares the active voxels, the output and every gradient with the dense operator."""
    layer.to(x.features.device, torch.promote_types(dtype_of(precision), torch.float32))
    operands = [x.features, *layer.parameters()]
    exact = features, *parameters = [t.detach().cpu().double().requires_grad_() for t in operands]
    out, grid, mask = layer(x), to_grid(features, x), to_grid(torch.ones_like(features), x)
    if parameters:
        inverse = {"inverted": inverted, "shape": out.spatial_shape} if inverted else {}
        want = convolved(layer, grid, *parameters, **inverse)
        reached = convolved(layer, mask, torch.ones_like(parameters[0]), **inverse)
    else:
        geometry = layer.kernel_size, layer.stride, layer.padding, layer.dilation
        want, reached = dense.pooled(type(layer).__name__[6:9], grid, mask, *geometry)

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
