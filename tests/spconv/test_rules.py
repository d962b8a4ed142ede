"""Keys, edited indices and bad input."""

import copy

import numpy as np
import pytest
import torch

from ocnn import spconv
from ocnn._voxels import maps
from ocnn.spconv import SparseConv3d, SparseConvTensor, SparseInverseConv3d, SubMConv3d
from tests.spconv.oracle import check_layer, random_tensor
from tests.tolerances import assert_close


def tensor(**options):
    return random_tensor([6, 6, 6], dtype=torch.float32, **options)


def flip_in_place(x):
    x.indices[:, 1] = 5 - x.indices[:, 1]


def assign(x):
    x.indices = x.indices.flip(0)


def shrink(x):
    x.indices, x._features = x.indices[:9], x.features[:9]


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("edit", [flip_in_place, assign, shrink])
def test_edited_indices_are_noticed(edit, inference, device):
    layer = SubMConv3d(3, 3, 3, indice_key="same").to(device).double()
    with torch.inference_mode(inference):
        x = layer(random_tensor([6, 6, 6], device=device))
        edit(x)
        fresh = SparseConvTensor(x.features, x.indices.clone(), [6, 6, 6], 2)
        assert_close(layer(x).features, layer(fresh).features)


def test_an_edit_through_numpy_is_noticed():
    x, layer = random_tensor([6, 6, 6]), SubMConv3d(3, 3, 3).double()
    layer(x)
    x.indices.numpy()[:, 1:] = x.indices.numpy()[:, :0:-1].copy()
    check_layer(layer, x)


def test_an_inverse_layer_gives_the_indices_as_they_were():
    x = tensor()
    before, down = x.indices.clone(), SparseConv3d(3, 3, 2, 2, indice_key="down")(x)
    x.indices.zero_()
    assert SparseInverseConv3d(3, 3, 2, "down")(down).indices.equal(before)


def test_a_table_is_built_once_also_for_a_tensor_that_was_made_anew(monkeypatch):
    built, build = [], maps._build_map
    monkeypatch.setattr(maps, "_build_map", lambda *args: built.append(args) or build(*args))
    x = tensor()
    out = SubMConv3d(3, 3, 3)(SubMConv3d(3, 3, 3, padding=1, indice_key="a")(x))
    anew = SparseConvTensor(out.features, out.indices, [6, 6, 6], 2, None, None, out.indice_dict)
    SubMConv3d(3, 3, 3, indice_key="a")(SubMConv3d(3, 3, 1, indice_key="a")(anew))
    assert len(built) == 1 and not x.indice_dict and list(out.indice_dict) == ["a"]


def test_a_tensor_that_was_used_in_inference_mode_can_be_trained_on():
    x = random_tensor([6, 6, 6], duplicates=3)
    layer = SubMConv3d(3, 3, 3).double()
    with torch.inference_mode():
        layer(x)
    check_layer(layer, x)


def test_duplicates_give_the_same_bits_each_time(device):
    x = random_tensor([6, 6, 6], 32, duplicates=5000, dtype=torch.float32, device=device)
    layer = SubMConv3d(32, 32, 3).to(device)

    def run():
        out = layer(SparseConvTensor(x.features, x.indices, [6, 6, 6], 2)).features
        return out, *torch.autograd.grad((out * x.features).sum(), [x.features, layer.weight])

    assert all(a.equal(b) for a, b in zip(run(), run(), strict=True))


@pytest.mark.parametrize("kind", [SubMConv3d, SparseConv3d, spconv.SparseConvTranspose3d])
@pytest.mark.parametrize("duplicates", [0, 5])
def test_the_pairs_under_a_key(kind, duplicates, device):
    x = random_tensor([6, 6, 6], duplicates=duplicates, device=device)
    layer = kind(3, 3, 3, 1 if kind is SubMConv3d else 2, 1, indice_key="a").to(device).double()
    out = layer(x)
    found, first_row = out.find_indice_pair("a"), {}
    assert found.indices.equal(x.indices) and found.out_indices.equal(out.indices)
    for row, cell in enumerate(out.indices.tolist()):
        first_row.setdefault(tuple(cell), row)
    for tap, offset in enumerate(torch.ones(3, 3, 3).nonzero() - 1):
        scale, shift = torch.tensor([1, *layer.stride]), torch.tensor([0, *offset])
        given = x.indices.cpu()
        cells = given * scale + shift if layer.transposed else (given - shift) / scale
        outputs = [first_row.get(tuple(cell)) for cell in cells.tolist()]
        want = [[row, output] for row, output in enumerate(outputs) if output is not None]
        assert found.indice_pair_num[tap] == len(want)
        assert found.indice_pairs[:, tap].T.tolist() == want + [[-1, -1]] * (len(given) - len(want))


def test_an_inverse_layer_follows_a_regular_one_of_one_tap():
    x, up = tensor(), SparseInverseConv3d(3, 2, 1, "a", bias=False)
    down = SparseConv3d(3, 3, 1, indice_key="a")(x)
    assert up(down).indices is x.indices
    assert_close(up(down).features, down.features @ up.weight.view(3, 2))


def test_selected_rows_and_a_shape_of_floats():
    x = random_tensor([6, 6, 6])
    x = SparseConvTensor(x.features, x.indices, np.array([1.5, 3, 6]) / [0.25, 0.5, 1], 2)
    layer = SubMConv3d(3, 3, 3, indice_key="a").double()
    some = layer(x).minus().select_by_index(torch.tensor([7, 2, 30]))
    assert some.spatial_shape == [6, 6, 6] and some.indices.equal(x.indices[[7, 2, 30]])
    assert_close(some.features, -layer(x).features[[7, 2, 30]])
    check_layer(SubMConv3d(3, 3, 5, indice_key="a"), some)


@pytest.mark.parametrize("strict", [True, False])
def test_a_checkpoint_of_spconv_1_is_refused_until_it_is_converted(strict):
    model = spconv.SparseSequential(SparseConv3d(3, 4, (3, 1, 2)), SubMConv3d(4, 2, 1, bias=False))
    old = {"0.weight": torch.randn(3, 1, 2, 3, 4), "0.bias": torch.randn(4)}
    old["1.weight"] = torch.randn(1, 1, 1, 4, 2)
    with pytest.raises(RuntimeError, match=r"1\.weight has the layout of .*convert_spconv1"):
        model.load_state_dict(old, strict)
    model.load_state_dict(new := spconv.utils.convert_spconv1(model, old))
    x = tensor()
    out = model(x)
    want = torch.conv3d(x.dense(), old["0.weight"].permute(4, 3, 0, 1, 2), old["0.bias"])
    want = want.movedim(1, -1)[tuple(out.indices.long().T)] @ old["1.weight"][0, 0, 0]
    assert_close(out.features, want)
    with pytest.raises(ValueError, match="only once"):
        spconv.utils.convert_spconv1(model, new)


def edited(x, **changes):
    x = copy.copy(x)
    vars(x).update(changes)
    return x


def down(x):
    return SparseConv3d(3, 3, 2, 2, indice_key="a")(x)


def keyed(x, size=3):
    return SubMConv3d(3, 3, size, indice_key="a")(x)


def reordered(x):
    return edited(x, indices=x.indices.flip(0))


MISTAKES = {
    "int32": lambda x: SparseConvTensor(x.features, x.indices.long(), [6, 6, 6], 2),
    "must be a tensor": lambda x: SparseConvTensor([[1.0]], x.indices, [6, 6, 6], 2),
    r"shape \(rows, 3\)": lambda x: SparseConvTensor(x.features, x.indices, [6, 6], 2),
    "1 to 4 axes": lambda x: SparseConvTensor(x.features, x.indices, [6] * 5, 2),
    "spatial_shape .* whole number": lambda x: SparseConvTensor(
        x.features, x.indices, [6.5] * 3, 2
    ),
    r"Column 3 .* spatial_shape \[6, 6, 3\]": lambda x: keyed(edited(x, spatial_shape=[6, 6, 3])),
    "Column 0 .* batch_size 1": lambda x: edited(x, batch_size=1).dense(),
    "runs from -1": lambda x: down(edited(x, indices=x.indices - 1)),
    "too large": lambda x: keyed(edited(x, spatial_shape=[2**21] * 3)),
    "a row for each": lambda x: keyed(x.replace_feature(x.features[1:])),
    "in_channels": lambda x: SubMConv3d(4, 3, 3)(x),
    "floating-point": lambda x: keyed(x.replace_feature(x.features.long())),
    "takes a SparseConvTensor": lambda x: keyed(x.features),
    "takes 2 axes": lambda x: spconv.SubMConv2d(3, 3, 3)(x),
    "replace_feature": lambda x: setattr(x, "features", x.features),
    r"'a' was used .*\[3, 3, 3\]": lambda x: keyed(keyed(x), 5),
    r"'a' was used .*stride=\[2": lambda x: down(down(x)),
    r"'b'.* has \['a'\]": lambda x: SparseInverseConv3d(3, 3, 2, "b")(down(x)),
    "No earlier layer": lambda x: SparseInverseConv3d(3, 3, 3, "a")(keyed(x)),
    "Give both the same": lambda x: SparseInverseConv3d(3, 3, 3, "a")(down(x)),
    "reverse order": lambda x: SparseInverseConv3d(3, 3, 2, "a")(reordered(down(x))),
    "sparse_add": lambda x: x + reordered(x),
    "one batch_size": lambda x: spconv.functional.sparse_add(x, down(x)),
    "leaves nothing": lambda x: SparseConv3d(3, 3, 7)(x),
    "odd sizes": lambda x: SubMConv3d(3, 3, 2),
    "groups": lambda x: SubMConv3d(4, 4, 3, groups=2),
    r"stride \(2, 2\) is not": lambda x: SparseConv3d(3, 3, 3, (2, 2)),
    "3,375 taps": lambda x: SparseConv3d(3, 3, 333),
    "has the indice_key 'b'": lambda x: SparseInverseConv3d(3, 3, 1, "b")(
        SparseConv3d(3, 3, 1, indice_key="a")(x)
    ),
    "Only a transposed": lambda x: SparseConv3d(3, 3, 3, output_padding=1),
    "no padding": lambda x: SparseConv3d(3, 3, 1, padding=1),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_named(words):
    with pytest.raises((TypeError, ValueError), match=words):
        MISTAKES[words](tensor())


def test_points_go_to_their_voxels_and_back(device):
    points = torch.tensor([[3.5, 0.5], [0.5, 1.5], [3.2, 0.1], [torch.nan, 1], [2, 2], [4, 0]])
    to_voxels = spconv.utils.PointToVoxel([1, 1], [0, 0, 4, 4], 2, 2, 3)
    grouped, cells, counts, ids = to_voxels.generate_voxel_with_id(points.to(device), True, True)
    assert cells.tolist() == [[0, 3], [1, 0]] and counts.tolist() == [2, 1]
    assert_close(grouped[0], torch.stack([points[0], points[2], (points[0] + points[2]) / 2]))
    back = spconv.utils.gather_features_by_pc_voxel_id(counts, ids, -7)
    assert back.tolist() == [2, 1, 2, -7, -7, -7]
    assert to_voxels(points[:0].to(device))[0].shape == (0, 3, 2)
    with pytest.raises(ValueError, match="num_point_features"):
        to_voxels(torch.zeros(5, 3))
    with pytest.raises(ValueError, match="lower corner first"):
        spconv.utils.PointToVoxel([1, 1], [4, 4, 0, 0], 2, 2, 3)


def test_the_voxeliser_for_arrays():
    to_voxels = spconv.utils.Point2VoxelCPU3d([1, 1, 1], [0, 0, 0, 4, 4, 4], 3, 9, 2)
    points, cells, _ = copy.deepcopy(to_voxels.point_to_voxel_empty_mean(np.float32([[3, 1, 0]])))
    assert points.numpy_view().tolist() == [[[3, 1, 0]] * 2] and type(cells + 1) is torch.Tensor


def test_names_for_toolboxes():
    model = spconv.SparseSequential(a=spconv.SparseMaxPool1d(2), b=spconv.SubMConv4d(2, 2, 3))
    spconv.assign_name_for_sparse_modules(model)
    found = [(layer._sparse_unique_name, spconv.modules.is_sparse_conv(layer)) for layer in model]
    assert found == [("a", False), ("b", True)]
