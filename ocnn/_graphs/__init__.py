"""Runs a model's Python on every call, and replays the GPU's work that it asks for.

A `Trace` watches one call, and gathers what it can defer into `Segment`s. A segment's `Pool` makes
a `Program` of it, and a `Capture` of that, whose `Replay` stands behind autograd's nodes.
`docs/graphs.md` has the design.
"""

from ocnn._graphs.forward import graphed, is_graphed
