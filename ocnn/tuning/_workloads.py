"""Pickles of ocnn 3.0.0 look for `Shape` here."""

from ocnn.tuning._search import Shape

__all__ = ["Shape"]
