"""Runs an exported graph in onnxruntime, and compares it with PyTorch."""

import contextlib
from collections.abc import Iterator

import onnxruntime
import torch
from torch import Tensor

from ocnn._export.pipeline import Pipeline, inputs_of
from ocnn.octree import Points

_TOLERANCE = 1e-4
# The tolerance grows with results above 1, and with logits above this. At logits of 5,000,
# PyTorch's own probabilities in float32 were 5e-4 from those in float64.
_LARGE_LOGIT = 100
_MAX_POINTS = 20_000
_ONLY_FATAL_MESSAGES = 4


def check(content: bytes, pipeline: Pipeline, cloud: Points, has_ties: bool) -> float:
    """Returns the largest difference on a finite cloud, on two of its points, and on one.

    Args:
        has_ties: Whether the model uses the place of a maximum, as unpooling does.

    Raises:
        ValueError: onnxruntime cannot run the graph, or its results differ.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL_MESSAGES
    options.intra_op_num_threads = torch.get_num_threads()
    with _running():
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    distances = (cloud.points - cloud.points[0]).norm(dim=1)
    nearest = cloud[distances.topk(min(cloud.npt, _MAX_POINTS), largest=False).indices]
    # Where two values nearly tie for a maximum, rounding decides which one wins, and the results
    # around it differ. Unlike a fault, that does not recur when the cloud is thinned.
    attempts = [nearest, nearest[::2], nearest[::3]] if has_ties else [nearest]
    checks = attempts, [nearest[[0, -1]]], [nearest[:1]]
    return max(_difference(session, pipeline, clouds) for clouds in checks)


def _difference(
    session: onnxruntime.InferenceSession, pipeline: Pipeline, attempts: list[Points]
) -> float:
    """On the first cloud that agrees. The next is tried only if most rows of this one did."""
    for part in attempts:
        with _running():
            feed = {name: values.numpy() for name, values in inputs_of(part).items()}
            result = torch.from_numpy(session.run(None, feed)[0])
        errors, limit = _errors_of_rows(result, pipeline.expected(part), pipeline.softmax)
        if (agrees := errors <= limit).all():
            return float(errors.max())
        if agrees.float().mean() < 0.5:
            break
    raise ValueError(
        f"Nothing was written, because on {part.npt:,} points the exported model differs from "
        f"PyTorch by {errors.max():.2g}. Look for a layer that draws random numbers in eval mode, "
        "keeps state between calls, or gives NaN."
    )


def _errors_of_rows(result: Tensor, expected: Tensor, softmax: bool) -> tuple[Tensor, float]:
    """The largest error in each row, and how large one may be."""
    if result.shape != expected.shape:
        raise ValueError(
            f"Nothing was written, because the exported model gives the shape "
            f"{tuple(result.shape)} where PyTorch gives {tuple(expected.shape)}. Look for a layer "
            "that treats sizes of 1 in its own way, as squeeze() does."
        )
    largest = float(expected.abs().nan_to_num(posinf=0).max())  # A masked logit is infinite.
    scale = largest / (_LARGE_LOGIT if softmax else 1)
    errors = (result - (expected.softmax(1) if softmax else expected)).abs().flatten(1).amax(1)
    return errors, _TOLERANCE * max(1.0, scale)


@contextlib.contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The errors of onnxruntime have no base class of their own.
        raise ValueError(
            "Nothing was written, because onnxruntime cannot run the exported model. The name of "
            f"a node starts with that of its layer. {error}"
        ) from error
