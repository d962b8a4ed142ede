"""Uncommon types and edits give the common ones' result, or an error that names the cause."""

import numpy as np
import pytest
import torch

from ocnn import modules, nn
from ocnn.dataset import CollateBatch
from ocnn.octree import Octree, Points, merge_octrees
from ocnn.octree._levels.neighbors import neighbor_table
from ocnn.octree._levels.record import find_record
from tests.conv.oracle import make_octree
from tests.tolerances import assert_close


def rows(octree, depth, nempty=False):
    return torch.randn(len(octree.key(depth, nempty)), 4)


def test_a_node_emptied_without_renumbering_acts_like_a_split():
    edited, split = make_octree((40,)), make_octree((40,))
    edited.children[4][edited.nempty_index(4)[1]] = -1
    split.octree_split(edited.children[4] >= 0, 4)
    for stride, kernel in (1, "333"), (2, "222"):
        assert torch.equal(*(o.get_neigh(4, kernel, stride, True) for o in (edited, split)))
    assert torch.equal(*(o.search_key(split.keys[4], 4, True) for o in (edited, split)))
    for octree in edited, split:
        octree.points[4] = None
    assert torch.equal(*(merge_octrees([o, o]).children[4] for o in (edited, split)))


def test_the_table_of_a_level_that_is_a_slice_is_aligned_for_the_kernels():
    octree = make_octree()
    children = torch.cat([octree.children[0][:1], octree.children[4]])[1:]
    octree._records[4] = find_record(4, octree.keys[4], children)
    octree.keys[4], octree.children[4] = octree._records[4].keys, octree._records[4].children
    table = neighbor_table(octree, 4, "222", 2, True)
    assert table.data_ptr() % 16 == 0
    assert torch.equal(table.flatten(), children)


def test_a_depth_given_as_a_tensor_is_left_unchanged():
    octree, depth, block = make_octree(), torch.tensor(4), modules.OctreeConvGn(4, 4, 1, 2, 2)
    x = rows(octree, 4)
    assert torch.equal(block(x, octree, depth), block(x, octree, 4))
    assert depth == 4


def test_a_depth_of_a_narrow_type_does_not_overflow():
    octree = make_octree((9,), 9)
    query = torch.nn.functional.pad(octree.cell_centers(8, True), (0, 1))
    for layer, depth, extra in (
        (nn.OctreeInterp(), 8, [query]),
        (nn.OctreeUpsample(), 8, []),
        (nn.Octree2Voxel(), 3, []),
    ):
        x = rows(octree, depth)
        got = layer(x, octree, np.uint8(depth), *extra)
        assert torch.equal(got, layer(x, make_octree((9,), 9), depth, *extra))


def test_queries_in_a_list_keep_map_coordinates():
    octree, box = Octree(4), (6e6, 6e6 + 1)
    octree.build_octree(Points([[6e6 + 0.2] * 3]), *box)
    x = rows(octree, 4, True)
    assert torch.equal(
        nn.OctreeInterp("nearest", True)(x, octree, 4, [[6e6 + 0.2] * 3 + [0]], *box), x
    )


@pytest.mark.parametrize("size", [torch.tensor(2), np.array(2)])
def test_a_kernel_size_without_dimensions_and_an_endless_buffer(size):
    assert nn.OctreeConv(4, 4, size, max_buffer=float("inf")).kernel == "222"


def test_a_mask_can_be_pooled():
    octree = make_octree()
    mask = rows(octree, 4, True) > 0
    want = nn.octree_max_pool(mask.float(), octree, 4, True).bool()
    assert torch.equal(nn.octree_max_pool(mask, octree, 4, True), want)


def test_a_function_may_replace_a_blocks_activation():
    octree, block = make_octree(), modules.OctreeResBlock2(4, 4)
    x, first = rows(octree, 4), block.conv3x3a
    for owner in block, first:
        del owner.relu
        owner.relu = torch.sin
    want = (block.conv3x3b(first.bn(first.conv(x, octree, 4)).sin(), octree, 4) + x).sin()
    assert_close(block(x, octree, 4), want)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x, o: nn.OctreeConv(4, 4)(x, [o], 4), "Octree, got list.*merge_octrees"),
        (lambda x, o: modules.OctreeConvBn(4, 4)(x, None, 4), "Octree, got NoneType"),
        (lambda x, o: nn.OctreeConv(4, 4)(x, o, 4.0), "depth must be an integer"),
        (lambda x, o: nn.search_value(x, o.keys[4].numpy(), o.keys[4]), "key must be a tensor"),
        (lambda x, o: nn.search_value(x, o.keys[4], o.keys[4].float()), "int64"),
        (lambda x, o: nn.col2octree(nn.octree2col(x, o, 4).numpy(), o, 4), "data must be a"),
        (lambda x, o: nn.octree_max_unpool(rows(o, 3), np.zeros(1), o, 3), "indices must be a"),
        (lambda x, o: nn.DropPath(0.5)(x.numpy()), "data must be a tensor"),
        (lambda x, o: nn.OctreeDropPath(0.5)(x, o, 4, np.zeros(len(x))), "batch_id must be a"),
        (lambda x, o: nn.octree_conv.octree_conv(x, np.zeros(1), o, 4, 4, 4), "weights must be"),
    ],
)
def test_arguments_of_the_wrong_type_are_named(call, cause):
    octree = make_octree()
    with pytest.raises(TypeError, match=cause):
        call(rows(octree, 4), octree)


def test_narrow_integer_points_do_not_wrap():
    def cloud(x, dtype):
        return Points(torch.tensor([[x, 0, 0]], dtype=dtype))

    moved, scaled, flipped = (
        cloud(200, torch.uint8),
        cloud(200, torch.uint8),
        cloud(-128, torch.int8),
    )
    moved.translate(torch.tensor(100))
    scaled.scale(torch.tensor(2))
    flipped.flip("x")
    assert [p.points[0, 0].item() for p in (moved, scaled, flipped)] == [300, 400, 128]


def test_half_points_are_rescaled_without_overflow():
    cloud = Points(torch.tensor([[60000.0, 0, -60000]]).half())
    assert cloud.normalize(-60000, 60000, 1.0, inplace=False).tolist() == [[1, 0.5, 0]]
    cloud.centralize_scale(-60000, -30000)
    assert cloud.points.tolist() == [[7, 3, -1]]


def test_clip_takes_corners_as_lists():
    cloud = Points(torch.tensor([[0.0, 0, 0], [0, 0, 2], [2, 0, 0]]))
    assert cloud.clip([-1, -1, -1], [1, 1, 3]).tolist() == [True, True, False]


def test_unsigned_numpy_labels_collate_to_class_indices():
    labels = CollateBatch()([{"label": np.uint16(3)}, {"label": np.uint16(400)}])["label"]
    assert (labels.dtype, labels.tolist()) == (torch.int64, [3, 400])


def test_a_depthwise_subclass_may_compute_from_the_table_and_the_attributes():
    class Gathering(nn.OctreeDWConv):
        def forward(self, data, octree, depth):
            table = octree.get_neigh(depth, self.kernel, self.stride, self.nempty)
            assert table.dtype == torch.int64 and table.is_contiguous()
            columns = data[table] * (table >= 0)[..., None]
            return (columns * self.weights[:, 0]).sum(1) + (self.bias if self.use_bias else 0)

    octree = make_octree()
    layer = Gathering(in_channels=4, kernel_size=[3], stride=1, nempty=True, use_bias=True)
    torch.nn.init.normal_(layer.bias)
    x = rows(octree, 4, True)
    assert_close(layer(x, octree, 4), nn.OctreeDWConv.forward(layer, x, octree, 4))
