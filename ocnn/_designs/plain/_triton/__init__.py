"""The plain design's kernels and launchers. Importing any of these files imports Triton."""
