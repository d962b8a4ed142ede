"""What cannot be exported is an error that says where, and leaves the file as it was."""

import pytest
import torch
from torch import nn

import ocnn
from ocnn._export import checking
from ocnn.octree import Octree, merge_points
from tests.export.support import scene


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, data, octree):
        return self.function(data, octree)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(3, 3), Layer(function)])

    def forward(self, data, octree):
        return self.blocks[1](self.blocks[0](data), octree)


@pytest.fixture
def refuses(tmp_path, capfd):
    def export(model, message, example=None, **options):
        path, options = tmp_path / "model.onnx", {"depth": 1, "full_depth": 1, **options}
        path.write_bytes(b"earlier")
        with pytest.raises(ValueError, match=message):
            ocnn.export_onnx(model, path, example or scene(50, 1).points, nempty=True, **options)
        assert list(tmp_path.iterdir()) == [path]
        assert path.read_bytes() == b"earlier"
        assert capfd.readouterr() == ("", "")

    return export


FROZEN = {
    "len": lambda data, octree: data / len(data),
    "count": lambda data, octree: data / int(octree.nnum_nempty[1]),
    "branch": lambda data, octree: data if data.shape[0] > 4 else -data,
    "value": lambda data, octree: data if data.sum() > 0 else -data,
}


@pytest.mark.parametrize("name", FROZEN)
def test_a_layer_that_would_be_frozen_to_one_cloud_is_named_with_its_line(refuses, name):
    message = rf"'blocks\.1' \(Layer\) cannot be exported: .* freeze .*test_refusals.py.*\"{name}\""
    refuses(Model(FROZEN[name]), message)


def test_a_layer_that_needs_the_cubes_corner_as_numbers_is_named(refuses):
    refuses(Model(lambda _, octree: octree.to_points().points), r"'blocks\.1' .* cell_centers")


def test_a_layer_that_onnx_has_no_operator_for_is_named(refuses):
    refuses(Model(lambda data, _: data.digamma()), r"'blocks\.1' \(Layer\) .*digamma")


def test_a_voxel_front_end_is_named(refuses):
    def cells(octree):
        return torch.stack(octree.xyzb(octree.depth, True)[::-1], 1).int()

    def spconv(data, octree):
        return ocnn.spconv.SparseConvTensor(data, cells(octree), [64] * 3, 1).dense()

    refuses(Model(spconv), r"'blocks\.1' .* ocnn\.spconv")
    minkowski = Model(lambda data, octree: ocnn.minkowski.SparseTensor(data, cells(octree)).F)
    refuses(minkowski, r"'blocks\.1' .* ocnn\.minkowski")


def test_a_file_that_differs_from_pytorch_is_not_written(refuses):
    def unfaithful(data, octree):
        return data * (1.01 if torch.compiler.is_exporting() else 1)

    refuses(Model(unfaithful), "Nothing was written, .* differs from PyTorch by")


def test_the_check_forgives_only_a_few_rows_that_differ_on_one_cloud():
    class Both:
        """Stands for the session and the pipeline, which disagree on the first rows."""

        softmax = False

        def __init__(self, wrong_rows):
            self.wrong_rows = iter(wrong_rows)

        def run(self, _, feed):
            result = torch.zeros(len(feed["points"]), 2)
            result[: next(self.wrong_rows)] = torch.nan
            return [result.numpy()]

        def expected(self, cloud):
            return torch.zeros(cloud.npt, 2)

    def difference(*wrong_rows):
        both = Both(wrong_rows)
        return checking._difference(both, both, [scene(100, 1)] * 3)

    assert difference(10, 0) == 0
    for wrong_rows in [(1, 1, 1), (60, 0)]:
        with pytest.raises(ValueError, match="differs from PyTorch"):
            difference(*wrong_rows)


def test_results_that_the_file_cannot_give_are_refused(refuses):
    refuses(Model(lambda data, _: (data, data)), "one floating-point tensor .* not tuple")
    refuses(Model(lambda data, _: data.argmax(1)), r"not torch\.int64 of shape")
    refuses(Model(lambda data, _: torch.cat([data, data])), "a row for each point or leaf")


def test_bad_arguments_are_refused(refuses):
    model, cloud = Model(lambda data, _: data), scene(50, 1)
    refuses(model, "voxel_size or box, not both", voxel_size=1, box=(-1, 1))
    refuses(model, "batch of 2 clouds", merge_points([cloud, cloud]))
    refuses(model, "use a larger voxel_size", voxel_size=0.1)
    refuses(model, "outside the box", box=(-1, 1))
    refuses(model, "needs normals", feature="N")
    cloud.features[:, 0] = torch.nan
    refuses(model, "no point whose values are all finite", cloud)
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not Octree"):
        ocnn.export_onnx(Octree(3), "model.onnx", cloud, depth=3)


def test_an_operator_of_another_domain_is_refused(refuses):
    def gelu(data, octree):
        if not torch.compiler.is_exporting():
            return nn.functional.gelu(data)
        options = {"dtype": data.dtype, "shape": data.shape, "version": 1}
        return torch.onnx.ops.symbolic("com.microsoft::Gelu", [data], **options)

    refuses(Model(gelu), r"blocks\.1.* com\.microsoft::Gelu, which is not part of ONNX")
