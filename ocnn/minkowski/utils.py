"""From points to voxels, from samples to a batch, and the initialisation of kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ocnn._support import as_tensor
from ocnn._voxels import Repeats, voxelize, whole

__all__ = [
    "batch_sparse_collate",
    "batched_coordinates",
    "kaiming_normal_",
    "sparse_collate",
    "sparse_quantize",
]


def batched_coordinates(
    coords: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None
) -> Tensor:
    """Joins samples (rows, D) as (rows, 1 + D), with the sample first. Integers are floored."""
    parts = [_points(part) for part in coords]
    if len({part.shape[1] for part in parts}) != 1:
        raise ValueError("coords must be a list of samples that have the same number of columns.")
    joined = torch.cat([part.to(device or parts[0].device) for part in parts])
    joined = (joined if dtype.is_floating_point else whole(joined)).to(dtype)
    samples = torch.repeat_interleave(torch.tensor([len(part) for part in parts]))
    return torch.cat([samples[:, None].to(joined), joined], 1)


def sparse_collate(
    coords: Sequence[Any],
    feats: Sequence[Any],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: Any = None,
) -> tuple[Any, ...]:
    """`batched_coordinates`, the joined features and, if they are given, the joined labels."""
    if (rows := list(map(len, feats))) != (expected := list(map(len, coords))):
        raise ValueError(f"The samples have {expected} coordinates, but {rows} rows of features.")
    batch: list[Any] = [batched_coordinates(coords, dtype, device), _joined(feats, "feats")]
    if labels is not None:
        are_arrays = all(isinstance(part, Tensor | np.ndarray) for part in labels)
        batch.append(_joined(labels, "labels") if are_arrays else list(labels))
    return tuple(batch)


def batch_sparse_collate(
    data: Sequence[Sequence[Any]], dtype: torch.dtype = torch.int32, device: Any = None
) -> tuple[Any, ...]:
    """`sparse_collate`, as the `collate_fn` of a data loader."""
    coords, feats, *labels = zip(*data, strict=True)
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


def sparse_quantize(
    coordinates: Any,
    features: Any = None,
    labels: Any = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: Any = "cpu",
) -> Any:
    """Keeps the first point of each voxel. Labels that conflict become `ignore_label`.

    Gives those of the int32 coordinates, features, labels, index and inverse that apply.
    """
    points = _points(coordinates)
    if any(rows is not None and len(rows) != len(points) for rows in (features, labels)):
        raise ValueError(f"features and labels must have a row for each of {len(points)} points.")
    if quantization_size is not None:
        if not (torch.as_tensor(quantization_size) > 0).all():
            raise ValueError(f"quantization_size must be positive, not {quantization_size}.")
        points = points if points.is_floating_point() else points.double()
        points = points / torch.as_tensor(quantization_size, dtype=points.dtype).to(points.device)
    voxels, repeats = voxelize(pad(points, (1, 0)), (1,) * points.shape[1])
    index, inverse = repeats or Repeats.none(voxels)
    results: list[Any] = [] if return_maps_only else [voxels.cells[:, 1:].contiguous()]
    if features is not None and not return_maps_only:
        results.append(features[index if isinstance(features, Tensor) else index.cpu().numpy()])
    if labels is not None and not return_maps_only:
        given = as_tensor(labels, "labels").to(index.device)
        kept = given[index].to(torch.promote_types(given.dtype, torch.int32))
        kept[inverse[(given != kept[inverse]).nonzero()[:, 0]]] = ignore_label
        results.append(kept if isinstance(labels, Tensor) else kept.cpu().numpy())
    results += [index] * (return_index or return_maps_only) + [inverse] * return_inverse
    return results[0] if len(results) == 1 else tuple(results)


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: Any = "fan_in", nonlinearity: Any = "leaky_relu"
) -> Tensor:
    """PyTorch's, for a kernel (taps, in, out). A matrix is taken as (out, in)."""
    view = tensor.detach().permute(2, 1, 0) if tensor.dim() == 3 else tensor
    nn.init.kaiming_normal_(view, a, mode, nonlinearity)
    return tensor


def _points(coordinates: Any) -> Tensor:
    points = as_tensor(coordinates, "coordinates")
    if points.dim() != 2 or not points.shape[1]:
        raise ValueError(f"A sample's coordinates must be (rows, D), not {tuple(points.shape)}.")
    return points


def _joined(parts: Sequence[Any], name: str) -> Tensor:
    return torch.cat([torch.atleast_1d(as_tensor(part, name)) for part in parts])
