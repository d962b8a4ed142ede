"""The steps of an export, in order: convert, describe, check, and only then write."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ocnn._export.pipeline import Pipeline, inputs_of
from ocnn._support import replacing, require
from ocnn._version import __version__
from ocnn.octree import Points

# The version of the file's inputs, output and metadata.
FORMAT_VERSION = 1
# A protocol buffer holds 2 GiB, of which the graph takes a few megabytes.
_MAX_WEIGHT_BYTES = 2 * 10**9


def require_onnx() -> None:
    for module in ("onnx", "onnx_ir", "onnxscript", "onnxruntime"):
        require(module, "export")


@torch.no_grad()
def write_onnx(pipeline: Pipeline, path: Path, cloud: Points, metadata: Mapping[str, Any]) -> float:
    """Writes the file if it agrees with PyTorch on `cloud`, and returns the largest difference.

    The cloud's values must be finite, and its fields are the file's inputs. The trace sees none of
    its values.
    """
    import onnx_ir

    from ocnn._export.checking import check
    from ocnn._export.conversion import convert

    entries = {**metadata, "format_version": FORMAT_VERSION}
    texts = {key: json.dumps(value) for key, value in entries.items()}
    if (size := sum(weights.nbytes for weights in pipeline.parameters())) > _MAX_WEIGHT_BYTES:
        raise ValueError(
            f"The model has {size / 1e9:.1f} GB of weights, and one ONNX file holds "
            f"{_MAX_WEIGHT_BYTES / 1e9:g} GB. Export a smaller model."
        )
    model = convert(pipeline, inputs_of(cloud))
    model.producer_name, model.producer_version = "ocnn", __version__
    model.metadata_props.update(texts)
    content = onnx_ir.to_proto(model).SerializeToString()
    has_ties = any(node.op_type in ("ArgMax", "ArgMin") for node in model.graph)
    difference = check(content, pipeline, cloud, has_ties)
    with replacing(path) as file:
        file.write(content)
    return difference
