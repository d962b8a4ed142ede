"""The values that ops, backends, the tuner and the launchers pass to each other."""

from ocnn._operands.epilogue import NO_ACTIVATION, RELU, Epilogue, InPlaceEpilogue, NormTape
from ocnn._operands.kernel_map import KernelMap, MapSpec
from ocnn._operands.problem import BUCKETS, OPS, PRECISION_DTYPES, Job, Problem
from ocnn._operands.tables import checked_map, map_of_table
