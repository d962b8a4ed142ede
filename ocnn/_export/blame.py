"""Turns a failure deep inside PyTorch's exporter into an error that names the user's layer."""

import contextlib
import linecache
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch
from torch import fx, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ocnn._export.pipeline import Pipeline

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[1]


@contextlib.contextmanager
def blaming(pipeline: Pipeline) -> Iterator[None]:
    """Raises any error again as a ValueError that says where the model caused it, and how."""
    try:
        yield
    except Exception as error:  # Tracing runs the user's code, which fails in any way.
        causes = [error]
        while isinstance(cause := causes[-1].__cause__, Exception):
            causes.append(cause)
        stack = [place for cause in causes for place in traceback.walk_tb(cause.__traceback__)]
        raise ValueError(_message(pipeline, stack[::-1], causes[-1])) from error


def layer_of_node(node: fx.Node, pipeline: Pipeline) -> str | None:
    """The name within the model of the layer that a node came from. The model's own is ""."""
    modules = dict(pipeline.named_modules(remove_duplicate=False))
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return _name_of(modules.get(paths[-1]), pipeline) if paths else None


def _name_of(module: object, pipeline: Pipeline) -> str | None:
    return next((name for name, layer in pipeline.model.named_modules() if layer is module), None)


def _message(pipeline: Pipeline, stack: list[tuple[FrameType, int]], error: Exception) -> str:
    """`stack` starts with the innermost frame."""
    reason, source = _reason(error), ""
    # While the model is traced, its layers are on the stack. Later, a node of its graph is.
    for frame, line in stack:
        layer, node = frame.f_locals.get("self"), frame.f_locals.get("node")
        if isinstance(node, fx.Node) and (found := layer_of_node(node, pipeline)) is not None:
            if str(node.target).startswith("ocnn."):
                return _sentence(pipeline, found, "it uses another octree than that of its input")
            failure = f"PyTorch cannot translate its operator {node.target} to ONNX. {reason}"
            return _sentence(pipeline, found, failure)
        file = Path(frame.f_code.co_filename)
        if not source and not any(map(file.is_relative_to, _LIBRARIES)):
            code = linecache.getline(str(file), line).strip()
            source = f" See {file.name}, line {line}: {code}"
        if isinstance(layer, nn.Module) and (found := _name_of(layer, pipeline)) is not None:
            return _sentence(pipeline, found, reason) + source
    return _sentence(pipeline, "", reason)


def _sentence(pipeline: Pipeline, name: str, reason: str) -> str:
    kind = type(pipeline.model.get_submodule(name)).__name__
    subject = f"The layer {name!r} ({kind})" if name else f"The model ({kind})"
    return f"{subject} cannot be exported: {reason.rstrip('.')}."


def _reason(error: Exception) -> str:
    if isinstance(error, GuardOnDataDependentSymNode):
        return (
            "it turns a count or a value that depends on the cloud into a Python number, or "
            "branches on one, which would freeze the file to one cloud. Use x.shape[0] in place of "
            "len(x) or int(), and torch.where in place of if"
        )
    return str(error).strip().partition("\n")[0] or type(error).__name__
