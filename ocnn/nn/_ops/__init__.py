"""Differentiable ops: autocast and gradients, over either backend."""
