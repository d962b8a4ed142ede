"""From a pipeline to an ONNX graph, by PyTorch's exporter."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants
from torch import Tensor

from ocnn._export import translations
from ocnn._export.blame import blaming, layer_of_node
from ocnn._export.pipeline import SLAB, Pipeline

# That of ONNX 1.13, which brought opset 18. Runtimes refuse a newer one than they know.
_IR_VERSION = 8


def convert(pipeline: Pipeline, like: dict[str, Tensor]) -> ir.Model:
    """The graph for inputs with the names, dtypes and columns of those of `like`."""
    inputs = {name: values.new_zeros(2, values.shape[1]) for name, values in like.items()}
    count = torch.export.Dim("N")
    shapes = {name: {0: count} for name in inputs}
    if pipeline.takes_slab:
        inputs[SLAB], shapes[SLAB] = torch.zeros(2, dtype=torch.float64), {}
    with _quiet():
        with blaming(pipeline):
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
        elif "node" in node.meta and (layer := layer_of_node(node.meta["node"], pipeline)):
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
