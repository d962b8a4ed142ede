"""Which of PyTorch's operators give each row a result that depends on that row alone.

Padding is allowed in a tensor's first dimension only. This alone keeps a matrix product or an
attention from summing over rows, since either would first have to move them to another dimension.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ocnn._graphs.refusal import NotGraphable

# Besides those that PyTorch tags as pointwise. Names have no underscores at either end.
_BY_ROW = frozenset(
    """
    addmm alias baddbmm bernoulli bmm clone convolution copy detach elu empty_like expand fill
    full_like gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid_forward
    masked_fill mish mm mv native_dropout native_group_norm normal ones_like permute prelu_kernel
    rand_like randn_like relu rsub silu softplus softshrink squeeze threshold to_copy transpose
    uniform unsqueeze where zero zeros_like floor_divide
    scaled_dot_product_cudnn_attention scaled_dot_product_efficient_attention
    scaled_dot_product_flash_attention scaled_dot_product_flash_attention_for_cpu
    """.split()  # noqa: SIM905
)
# These are safe unless their argument `dim` or `dims` names the rows.
_ALONG_A_DIMENSION = frozenset(
    """
    all amax amin any argmax argmin cat cumprod cumsum flip gather glu linalg_cross
    linalg_vector_norm log_softmax logsumexp max mean min prod roll safe_softmax scatter select
    slice softmax sort split split_with_sizes stack std sum topk unbind var var_mean
    """.split()  # noqa: SIM905
)
_LAYER_NORMS = ("native_layer_norm", "fused_rms_norm")
# A view keeps the true rows in front, however many rows it makes of each.
_VIEWS = ("view", "unsafe_view")
# These take only the dtype and the device from their tensor.
_MAKERS = ("new_empty", "new_full", "new_ones", "new_zeros")
_HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

IsPadded = Callable[[int], bool]


def name_of(op: Any) -> str:
    return op.overloadpacket.__name__.strip("_")


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def waits_for_gpu(op: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether the host needs a value from the device in order to finish this call."""
    if name_of(op) in ("index", "index_put"):  # Only a mask has to be counted.
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    to_host = kwargs.get("device") == torch.device("cpu") and any(
        t.is_cuda for t in tensors_in(args)
    )
    return to_host or not _HOST_READS.isdisjoint(op.tags)


def check_operands(op: Any, args: tuple, kwargs: dict[str, Any], is_padded: IsPadded) -> None:
    """Refuses an operator on padded tensors before it runs, unless it keeps rows apart."""
    padded = [t for t in tensors_in((args, kwargs)) if t.dim() and is_padded(t.shape[0])]
    name = name_of(op)
    if not padded or (op.namespace == "aten" and _keeps_rows_apart(op, args, kwargs, padded[0])):
        return
    if name in _ALONG_A_DIMENSION or name in _LAYER_NORMS:
        raise NotGraphable(f"it calls {name} over rows, and padding would enter the result")
    raise NotGraphable(f"it calls {name} on rows, which is not known to keep them apart")


def check_results(op: Any, operands: Any, results: Any, is_padded: IsPadded) -> None:
    """Refuses an operator that has moved, dropped or added rows."""
    name = name_of(op)
    rows = {t.shape[0] for t in tensors_in(operands) if t.dim() and is_padded(t.shape[0])}
    for result in tensors_in(results)[: 1 if "attention" in name else None]:
        first, *others = result.shape or [1]
        kept = is_padded(first) if name in _VIEWS else {first} == rows
        if any(map(is_padded, others)) or (rows and not kept and name not in _MAKERS):
            raise NotGraphable(
                f"it moves or combines rows with {name}, and padding would change that"
            )


def _keeps_rows_apart(op: Any, args: tuple, kwargs: dict[str, Any], padded: Tensor) -> bool:
    name = name_of(op)
    if torch.Tag.pointwise in op.tags or name in _BY_ROW or name in _VIEWS or name in _MAKERS:
        return True
    parameters = op._schema.arguments
    given = {p.name: p.default_value for p in parameters} | kwargs
    given.update(zip((p.name for p in parameters), args, strict=False))
    if name in _LAYER_NORMS:
        return len(given["normalized_shape"]) < padded.dim()
    if name == "constant_pad_nd":
        return len(given["pad"]) < 2 * padded.dim()
    if name == "index":  # As in x[:, columns].
        return given["indices"][0] is None
    if name == "slice" and given["start"] in (0, None) and given["end"] in (sys.maxsize, None):
        return given["step"] == 1 or given["dim"] % padded.dim() != 0  # x[:, :3] begins with x[:].
    dims = given.get("dim", given.get("dims"))
    dims = [dims] if isinstance(dims, int) else dims or []
    rank = padded.dim() + (name == "stack")
    return name in _ALONG_A_DIMENSION and bool(dims) and all(dim % rank for dim in dims)
