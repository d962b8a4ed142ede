"""From a pipeline to an ONNX graph, by PyTorch's exporter.

A failure deep inside the exporter becomes an error that names the user's layer.
"""

import contextlib
import io
import linecache
import logging
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ocnn._export import translations
from ocnn._export.pipeline import SLAB, Pipeline

# That of ONNX 1.13, which brought opset 18. Runtimes refuse a newer one than they know.
_IR_VERSION = 8
_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[1]


def convert(pipeline: Pipeline, like: dict[str, Tensor]) -> ir.Model:
    """The graph for inputs with the names, dtypes and columns of those of `like`."""
    inputs = {name: values.new_zeros(2, values.shape[1]) for name, values in like.items()}
    count = torch.export.Dim("N")
    shapes = {name: {0: count} for name in inputs}
    if pipeline.takes_slab:
        inputs[SLAB], shapes[SLAB] = torch.zeros(2, dtype=torch.float64), {}
    with _quiet():
        with _blaming(pipeline):
            # Given the module, the ONNX exporter would answer a failure by trying other ways.
            traced = torch.export.export(pipeline, (inputs,), dynamic_shapes=[shapes], strict=False)
            program = torch.onnx.export(
                traced,
                input_names=list(inputs),
                output_names=["probabilities" if pipeline.softmax else "output"],
                opset_version=translations.OPSET,
                custom_translation_table=translations.TRANSLATIONS,
                # Its rewrites take 1e-12 for 0 and 0.9999999 for 1.
                optimize=False,
                verbose=False,
            )
        assert program is not None
        model = program.model
        _name_nodes(model, pipeline)
        _order_scatters(model)
        _simplify(model)
    _check_standard(model)
    for value in (*model.graph.inputs, *model.graph.outputs):
        assert value.shape is not None
        rows, *others = value.shape
        value.shape = ir.Shape([rows if isinstance(rows, int) else "N", *others])
    if pipeline.takes_slab:
        # An input with a default is not among those that a runtime asks for.
        slab = model.graph.inputs[-1]
        slab.const_value = ir.tensor(np.array([-np.inf, np.inf]), name=SLAB)
        model.graph.register_initializer(slab)
    model.ir_version = _IR_VERSION
    return model


def _name_nodes(model: ir.Model, pipeline: Pipeline) -> None:
    """Puts each node's layer, or its reason for failing, in its name, which runtimes report."""
    for node in model.graph:
        if reason := node.meta.get(translations.REASON_KEY):
            node.name = reason
        elif "node" in node.meta and (layer := _layer_of_node(node.meta["node"], pipeline)):
            node.name = f"{layer}/{node.name}"


def _order_scatters(model: ir.Model) -> None:
    """Replaces each `ScatterND` that adds, other than those of convolutions, which never repeat."""
    function = ir.serde.deserialize_function(translations.scatter_in_order.to_function_proto())
    model.functions[function.identifier()] = function
    model.opset_imports[function.domain] = 1
    for node in model.graph:
        if (
            node.op_type == "ScatterND"
            and node.attributes.get_string("reduction", "none") != "none"
        ):
            node.domain, node.op_type = function.domain, function.name


def _simplify(model: ir.Model) -> None:
    passes.InlinePass()(model)
    fold_constants(model, onnx_shape_inference=True)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedFunctionsPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.NameFixPass(),
        # They hold stack traces, with the paths of the machine that exports.
        passes.ClearMetadataAndDocStringPass(),
    )(model)
    for graph in model.graphs():
        results = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *results):
            value.metadata_props.clear()


def _check_standard(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if node.domain not in ("", "ai.onnx"):
            raise ValueError(
                f"{node.name} needs the operator {node.domain}::{node.op_type}, which is not part "
                "of ONNX. Write that layer with PyTorch's own operators."
            )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch prints whole graphs when a trace fails, and advice for its own developers."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


@contextlib.contextmanager
def _blaming(pipeline: Pipeline) -> Iterator[None]:
    """Raises any error again as a ValueError that says where the model caused it, and how."""
    try:
        yield
    except Exception as error:  # Tracing runs the user's code, which fails in any way.
        causes = [error]
        while isinstance(cause := causes[-1].__cause__, Exception):
            causes.append(cause)
        stack = [place for cause in causes for place in traceback.walk_tb(cause.__traceback__)]
        raise ValueError(_message(pipeline, stack[::-1], causes[-1])) from error


def _layer_of_node(node: fx.Node, pipeline: Pipeline) -> str | None:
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
        if isinstance(node, fx.Node) and (found := _layer_of_node(node, pipeline)) is not None:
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
