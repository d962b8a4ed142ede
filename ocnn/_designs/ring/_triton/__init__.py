"""The ring kernel, which is written in Gluon, and the Triton kernels that prepare its operands."""
