"""Frees what an autograd node keeps besides its saved tensors."""

import functools
from collections.abc import Callable
from typing import Any

from ocnn._runtime import private


def releases_context(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a `backward` whose context holds a kernel map, which autograd cannot save or free.

    Without it, each table and its plans live as long as the loss does. The backward pass builds
    more plans, so those of all levels would add up at its end. `backward` has to read
    `ctx.saved_tensors` first, so that a second pass gets PyTorch's error about `retain_graph`.
    """

    @functools.wraps(backward)
    def run_and_release(ctx: Any, *grads: Any) -> Any:
        result = backward(ctx, *grads)
        if not private.is_graph_kept():
            vars(ctx).clear()
        return result

    return run_and_release
