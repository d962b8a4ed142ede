"""Pickles of ocnn 3.0.0 look for `Tuned` here."""

from ocnn.tuning._search import Tuned

__all__ = ["Tuned"]
