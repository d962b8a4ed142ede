"""Both `ocnn` packages, through the API that they share."""

import torch
from torch import Tensor, nn

import ocnn
from benchmarks import reference
from benchmarks.cases import Case
from benchmarks.libraries import DTYPES, UNET, Layer, Widths
from benchmarks.libraries.by_hand import HandWrittenUNet
from benchmarks.libraries.voxels import FromPoints, Grid, VoxelLibrary
from benchmarks.scenes import CHANNELS, CLASSES, Batch
from ocnn.octree import Octree, Points


class OctreeLibrary:
    def layer(self, case: Case, batch: Batch) -> Layer:
        if case.is_for_spconv:
            return VoxelLibrary(ocnn.spconv).layer(case, batch)
        octree = build_octree(batch)
        depth = batch.depth - case.level - case.kind.startswith("up")
        device, dtype = batch.points.device, DTYPES[case.precision]
        conv = _module(case).to(device, dtype)
        rows = int((octree.nnum if case.kind == "conv-all" else octree.nnum_nempty)[depth])
        x = torch.randn(rows, case.c_in, device=device, dtype=dtype)
        return Layer(lambda x: conv(x, octree, depth), next(conv.parameters()), x, octree)

    def network(self, case: Case, batch: Batch, widths: Widths) -> nn.Module:
        network = (_on_voxels if case.is_for_spconv else _on_octree)(case, batch, widths)
        if case.graphed:
            ocnn.graphed(network.model)
        return network


def _on_voxels(case: Case, batch: Batch, widths: Widths) -> FromPoints:
    if case.kind != "minkowski":
        return VoxelLibrary(ocnn.spconv).network(case, batch, widths)
    from benchmarks.libraries.minkunet import MinkUNet  # ocnn 2.3.3 lacks what it imports.

    return FromPoints(MinkUNet(widths), Grid(batch, batch.depth, is_unsorted=True))


def _on_octree(case: Case, batch: Batch, widths: Widths) -> "_FromPoints":
    class UNet(ocnn.models.UNet):
        def config_network(self) -> None:
            super().config_network()
            vars(self).update(widths._asdict())

    model: nn.Module
    if case.kind == "resnet":
        model = ocnn.models.ResNet(CHANNELS, CLASSES, 3, 4)
    elif case.kind == "by-hand":
        model = HandWrittenUNet(widths)
    else:
        model = UNet(CHANNELS, CLASSES, "nearest", nempty=True)
    return _FromPoints(model, per_point=case.kind != "resnet")


class _FromPoints(nn.Module):
    def __init__(self, model: nn.Module, per_point: bool) -> None:
        super().__init__()
        self.model, self.per_point = model, per_point

    def forward(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        octree = build_octree(batch)
        data = octree.get_input_feature("F", nempty=self.per_point).to(dtype)
        query = [torch.cat([batch.points, batch.batch_id], 1)] if self.per_point else []
        return self.model(data, octree, batch.depth, *query)


def build_octree(batch: Batch) -> Octree:
    points = Points(
        batch.points, features=batch.features, batch_id=batch.batch_id, batch_size=batch.size
    )
    octree = Octree(batch.depth, 2, batch.size, batch.points.device)
    octree.build_octree(points)
    octree.construct_all_neigh()
    return octree


def octree_with_tables(batch: Batch, ours: bool) -> Octree:
    """A new octree, after asking for each table that UNet's layers ask for."""
    octree = build_octree(batch)
    get_table = Octree.get_neigh
    if ours:
        # Our layers do not call `get_neigh`, which would add an int64 copy.
        from ocnn.octree._levels import neighbor_table

        get_table = neighbor_table  # type: ignore[assignment]
    coarsest = batch.depth - len(UNET.encoder_blocks)
    tables = [(depth, "333", 1) for depth in range(coarsest, batch.depth + 1)]
    tables += [(depth, "222", 2) for depth in range(coarsest + 1, batch.depth + 1)]
    for table in tables:
        get_table(octree, *table, True)
    return octree


def check_layer(case: Case, layer: Layer) -> tuple[float, int]:
    """The error of our layer against the reference, and how many pairs of rows it joins."""
    from ocnn.tuning._search import ERROR_LIMITS  # Not at the top: ocnn 2.3.3 lacks it.

    def cells(level: int) -> Tensor:
        if case.is_for_spconv:
            return layer.structure.roll(-1, 1).long()
        depth = layer.structure.depth - level
        return torch.stack(layer.structure.xyzb(depth, case.kind != "conv-all"), 1).long()

    strided = case.kind.startswith(("down", "up"))
    pairs = reference.find_pairs(
        cells(case.level), cells(case.level + strided), 1 + strided, 1 + (case.kind == "wide")
    )
    y, grad_x, grad_w = layer()
    weights = layer.weights
    if case.is_for_spconv:
        weights, grad_w = (w.flatten(1, 3).permute(1, 2, 0) for w in (weights, grad_w))
    if case.kind.startswith("up"):
        pairs = [(coarse, fine) for fine, coarse in pairs]
        weights, grad_w = weights.mT, grad_w.mT
    operands = [layer.x, weights, layer.grad_y]
    error = reference.check([y, grad_x, grad_w], operands, pairs, ERROR_LIMITS[case.precision])
    return error, sum(len(sources) for sources, _ in pairs)


def _module(case: Case) -> nn.Module:
    channels = case.c_in, case.c_out
    match case.kind:
        case "down":
            return ocnn.nn.OctreeConv(*channels, [2], 2, nempty=True)
        case "up":
            return ocnn.nn.OctreeDeconv(*channels, [2], 2, nempty=True)
        case "down-k2":
            return ocnn.nn.OctreeConvK2(*channels, nempty=True)
        case "up-k2":
            return ocnn.nn.OctreeDeconvK2(*channels, nempty=True)
        case "depthwise":
            return ocnn.nn.OctreeDWConv(case.c_in, nempty=True)
    return ocnn.nn.OctreeConv(*channels, nempty=case.kind == "conv")
