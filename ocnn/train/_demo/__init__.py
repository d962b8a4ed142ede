"""`ocnn demo`: training and prediction on generated scenes."""

from ocnn.train._demo.run import run_demo
