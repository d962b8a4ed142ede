"""Keys, layouts, samples, utilities and bad input."""

import numpy as np
import pytest
import torch
from torch import nn

import ocnn.minkowski as ME
from ocnn.minkowski.resnet_block import Bottleneck
from tests.minkowski.oracle import random_tensor

Mode = ME.SparseTensorQuantizationMode


def tensor(**options):
    return random_tensor(dtype=torch.float32, **options)


def conv(size=3, stride=1, kind=ME.MinkowskiConvolution, dimension=3):
    return kind(3, 3, size, stride, dimension=dimension)


def up(stride=2):
    return conv(2, stride, ME.MinkowskiConvolutionTranspose)


def of(*coordinates, **options):
    return ME.SparseTensor(torch.ones(len(coordinates), 3), torch.tensor(coordinates), **options)


def test_the_layouts_of_a_checkpoint():
    model = nn.ModuleDict(
        {
            "one": ME.MinkowskiConvolution(2, 3, 1, bias=True, dimension=4),
            "strided": ME.MinkowskiConvolution(2, 3, 1, 2, dimension=3),
            "up": ME.MinkowskiConvolutionTranspose(2, 3, 2, 2, dimension=3),
            "each": ME.MinkowskiChannelwiseConvolution(2, 3, bias=True, dimension=2),
            "linear": ME.MinkowskiLinear(2, 3, bias=False),
            "slope": ME.MinkowskiPReLU(),
            "norm": ME.MinkowskiInstanceNorm(3),
        }
    )
    assert {name: tuple(value.shape) for name, value in model.state_dict().items()} == {
        "one.kernel": (2, 3),
        "one.bias": (1, 3),
        "strided.kernel": (1, 2, 3),
        "up.kernel": (8, 2, 3),
        "each.kernel": (9, 2),
        "each.bias": (1, 2),
        "linear.linear.weight": (3, 2),
        "slope.module.weight": (1,),
        "norm.weight": (1, 3),
        "norm.bias": (1, 3),
    }


def test_sync_batch_norm_keeps_the_parameters_and_the_mode():
    block = Bottleneck(4, 1, dimension=3).eval()
    before = block.state_dict(keep_vars=True)
    after = ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(block).state_dict(keep_vars=True)
    assert list(before) == list(after) and all(before[name] is after[name] for name in before)
    assert type(block.norm3.bn) is nn.SyncBatchNorm and not block.norm3.bn.training


def test_layers_of_one_stride_share_a_key_and_a_unet_gives_the_rows_back():
    x = tensor()
    coarse = conv(3, 2)(x)
    assert coarse.coordinate_map_key == ME.CoordinateMapKey([2, 2, 2], "")
    assert ME.cat(coarse, ME.MinkowskiAvgPooling(2, 2, dimension=3)(x)).shape[1] == 6
    assert up()(coarse).C.equal(x.C)
    by_value = ME.CoordinateMapKey([1, 1, 1], "")
    assert ME.SparseTensor(x.F, None, 1, by_value, x.coordinate_manager).C.equal(x.C)


def test_given_coordinates_get_the_layers_stride_and_do_not_take_its_key():
    x, wanted = tensor(), torch.tensor([[1, 2, 0, -2], [0, 0, 0, 0]])
    out = conv(2, 2)(x, wanted)
    assert out.C.tolist() == wanted.tolist() and out.tensor_stride == [2, 2, 2]
    assert len(conv(2, 2)(x)) > 2


def test_edited_coordinates_change_no_layer():
    coordinates = tensor().C
    before, layer = coordinates.clone(), conv()
    x = ME.SparseTensor(torch.randn(len(coordinates), 3), coordinates)
    coordinates.zero_()
    x.C.zero_()
    assert layer(x).C.equal(before) and layer(x).F.equal(layer(ME.SparseTensor(x.F, before)).F)


def test_the_shared_manager(monkeypatch):
    monkeypatch.setattr(ME.manager._shared, "is_on", False)
    ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    a, b = of([0, 1]), of([0, 2])
    assert (a + b).C.tolist() == [[0, 1], [0, 2]]
    ME.clear_global_coordinate_manager()
    assert of([0, 1]).coordinate_manager is not a.coordinate_manager
    ME.clear_global_coordinate_manager()


def test_the_pairs_of_a_kernel_map():
    x = of([0, 0, 0], [0, 1, 0], [0, 0, -1], [1, 1, 0])
    manager, key = x.coordinate_manager, x.coordinate_map_key
    pairs = manager.kernel_map(key, manager.stride(key, 2), stride=2, kernel_size=2)
    assert manager.get_coordinates(manager.stride(key, 2)).tolist() == [
        [0, 0, -2],
        [0, 0, 0],
        [1, 0, 0],
    ]
    found = {tap: rows.tolist() for tap, rows in pairs.items()}
    assert found == {0: [[0], [1]], 1: [[1, 3], [1, 2]], 2: [[2], [0]]}


def test_samples_keep_their_places_when_one_is_missing_or_pruned(device):
    coordinates = torch.tensor([[3, 5], [0, 1], [2, 2], [0, -4]])
    features = torch.arange(4.0, requires_grad=True)[:, None]
    x = ME.SparseTensor(features, coordinates, device=device)
    x = ME.MinkowskiPruning()(x, x.C[:, 0] < 3)
    assert [rows.tolist() for rows in x.decomposition_permutations] == [[0, 2], [], [1], []]
    assert [part.mul_(2).sum() for part in x.decomposed_features] == [8, 0, 4, 0]
    assert x.coordinates_at(0).tolist() == [[1], [-4]] and x.features_at(2).tolist() == [[2]]
    pooled = ME.MinkowskiGlobalSumPooling()(x)
    assert pooled.C[:, 0].tolist() == [0, 2, 3] and pooled.F[:, 0].tolist() == [4, 2, 0]


def test_a_tensor_slices_to_the_rows_that_it_was_given():
    features, coordinates = torch.tensor([[1.0], [2], [4]]), torch.tensor([[0, 7], [0, 1], [0, 7]])
    x = ME.SparseTensor(features, coordinates, quantization_mode=Mode.UNWEIGHTED_SUM)
    assert (x + x).cat_slice(x).F.tolist() == [[10, 5], [4, 2], [10, 5]]
    assert x.unique_index.tolist() == [0, 1]


def test_a_field_is_pooled_and_split_by_sample():
    points = torch.tensor([[1, 0.5], [0, -2.5], [1, 0.6]])
    field = ME.MinkowskiReLU()(ME.TensorField(torch.tensor([[1.0], [-2], [4]]), points))
    assert ME.MinkowskiGlobalAvgPooling()(field).F.tolist() == [[0], [2.5]]
    assert field.coordinates_at(0).tolist() == [[-2.5]]
    assert field.sparse(2).C.tolist() == [[1, 0], [0, -4]]


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_sparse_quantize(convert):
    points = convert([[0.1, 0.9], [-0.1, 0.0], [0.4, 0.6], [-0.2, 0.3]])
    arrays = points, convert([5, 6, 7, 8]), convert([1, 2, 1, 3])
    results = ME.utils.sparse_quantize(*arrays, -1, True, True, quantization_size=0.5)
    assert [part.tolist() for part in results] == [
        *([[0, 1], [-1, 0]], [5, 6], [1, -1]),
        *([0, 1], [0, 1, 0, 1]),
    ]
    assert type(results[1]) is type(results[2]) is type(points)
    assert ME.utils.sparse_quantize(points[:1], points[:1])[1].shape == (1, 2)


def test_collation():
    samples = [
        (np.array([[-0.5, 1.5]]), np.ones((1, 2)), 7),
        (torch.zeros(2, 2), torch.ones(2, 2), 9),
    ]
    coordinates, features, labels = ME.utils.batch_sparse_collate(samples)
    assert coordinates.tolist() == [[0, -1, 1], [1, 0, 0], [1, 0, 0]]
    assert (coordinates.dtype, features.shape, labels) == (torch.int32, (3, 2), [7, 9])


@pytest.mark.parametrize("mode, fan", [("fan_in", 8 * 16), ("fan_out", 8 * 256)])
def test_kaiming_normal(mode, fan):
    kernel = ME.utils.kaiming_normal_(nn.Parameter(torch.empty(8, 16, 256)), mode=mode)
    assert kernel.var().item() == pytest.approx(2 / fan, rel=0.05)


def at_key(x, key, manager):
    return ME.SparseTensor(x.F, coordinate_map_key=key, coordinate_manager=manager)


MISTAKES = {
    "coordinates must be a tensor": lambda x: ME.SparseTensor(x.F, x.C.numpy()),
    "integers or floats": lambda x: ME.SparseTensor(x.F, x.C > 0),
    r"shape \(rows, 1 \+ axes\)": lambda x: ME.SparseTensor(x.F, x.C[:, 0]),
    r"shape \(rows, 1 \+ 3\)": lambda x: x.features_at_coordinates(x.C[:, 1:].float()),
    "dimension=3, but the coordinates have 2": lambda x: conv()(of([0, 1, 2])),
    "must be the sample, but holds -2": lambda x: ME.SparseTensor(x.F, x.C[:, 1:]),
    "must be finite": lambda x: of([0, torch.nan]),
    "fit in int32. Drop": lambda x: of([0, 2**31]),
    "grids of .* too large": lambda x: of([0] * 5, [0] + [2**16] * 4),
    "up to 2147483648 in size": lambda x: conv(3, 2, ME.MinkowskiGenerativeConvolutionTranspose, 1)(
        of([0, -(2**31)], tensor_stride=2)
    ),
    "a row for each of the 40": lambda x: ME.SparseTensor(x.F[1:], x.C),
    "either coordinates": lambda x: at_key(x, x.coordinate_map_key, None),
    "key of another": lambda x: at_key(x, x.coordinate_map_key, tensor().coordinate_manager),
    "another coordinate manager": lambda x: conv()(x, tensor()),
    r"\[4, 4, 4\].* another": lambda x: conv()(x, ME.CoordinateMapKey([4] * 3)),
    "one coordinate manager": lambda x: x + tensor(),
    "the same rows": lambda x: ME.cat(x, tensor(beside=x)),
    "in place needs the same rows": lambda x: x.__iadd__(tensor(beside=x)),
    "not int": lambda x: x * 2,
    "one tensor stride": lambda x: x + conv(2, 2)(x),
    "stride 2 does not divide the tensor stride 1": lambda x: up()(x),
    "stride 3 does not divide the tensor stride 2": lambda x: up(3)(conv(2, 2)(x)),
    "stride 2 does not divide all": lambda x: ME.SparseTensor(x.F, x.C, 2),
    "one number of channels": lambda x: ME.MinkowskiUnion()(x, x._with(x.F[:, :1])),
    "40 coordinates": lambda x: conv()(x._with(x.F[1:])),
    "holds -1": lambda x: ME.TensorField(x.F, x.C - 1.0).decomposed_features,
    "must be positive": lambda x: ME.utils.sparse_quantize(x.F, quantization_size=[1, 0, 1]),
    "no neighbours": lambda x: conv()(ME.MinkowskiGlobalPooling()(x)),
    "global pooling's result": lambda x: ME.MinkowskiBroadcast()(x, x),
    "a boolean for each": lambda x: ME.MinkowskiPruning()(x, x.F[:, 0]),
    "none negative": lambda x: x.dense(),
    "holds them": lambda x: x.dense((2, 3, 2, 2, 2), -2),
    "must divide min_coordinate": lambda x: conv(2, 2)(x).dense(None, -3),
    "NO_QUANTIZATION": lambda x: of([0, 1], [0, 1], quantization_mode=Mode.NO_QUANTIZATION),
    "SPLAT": lambda x: of([0, 1], quantization_mode=Mode.SPLAT_LINEAR_INTERPOLATION),
    "takes a SparseTensor, not TensorField": lambda x: conv()(ME.TensorField(x.F, x.C)),
    "or a TensorField, not Tensor": lambda x: ME.MinkowskiReLU()(x.F),
    "in_channels": lambda x: ME.MinkowskiConvolution(4, 3, 3, dimension=3)(x),
    "floating-point": lambda x: conv()(x._with(x.F.long())),
    "dimension=, not None": lambda x: ME.MinkowskiConvolution(3, 3, 3),
    "kernel_size -1": lambda x: ME.MinkowskiConvolution(3, 3, dimension=3),
    "Custom regions": lambda x: ME.KernelGenerator(3, axis_types=[0, 1], dimension=2),
    "odd sizes": lambda x: ME.KernelGenerator(2, region_type=1, dimension=2),
    "3,375 taps": lambda x: conv(9, dimension=4),
    "rows of features": lambda x: ME.utils.sparse_collate([x.C], [x.F[1:]]),
    "same number of columns": lambda x: ME.utils.batched_coordinates([x.C, x.F]),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_named(words):
    with pytest.raises((TypeError, ValueError), match=words):
        MISTAKES[words](tensor())
