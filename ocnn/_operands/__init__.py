"""The values that ops, backends, the tuner and the launchers pass to each other."""

from ocnn._operands.kernel_map import KernelMap, MapSpec, checked_map, map_of_table
from ocnn._operands.problem import (
    BUCKETS,
    NO_ACTIVATION,
    OPS,
    PRECISION_DTYPES,
    RELU,
    Epilogue,
    InPlaceEpilogue,
    Job,
    NormTape,
    Problem,
)
