"""Watches a model while it runs on padded arguments, and stops it where padding would matter.

These checks follow the operators that run, and do not compare numbers. So they need no tolerance,
and hold for later batches and weights too. An operator that is not known to be safe is refused.
"""

from ocnn._graphs.checks.watcher import Watcher

__all__ = ["Watcher"]
