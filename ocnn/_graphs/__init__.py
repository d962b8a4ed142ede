"""Runs a model's Python on every call, and replays the GPU's work that it asks for.

    forward -> trace -> segment -> pool -> program -> capture -> node

`docs/graphs.md` has the design.
"""

from ocnn._graphs.forward import graphed, is_graphed

__all__ = ["graphed", "is_graphed"]
