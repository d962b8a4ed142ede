"""Compares this library with ocnn 2.3.3, which runs as a black box in another process.

    pip install --no-deps --target /tmp/ocnn-2.3.3 ocnn==2.3.3
    python -m tools.compare_with_2x /tmp/ocnn-2.3.3 [part of a case name ...]

It prints a table, and exits with status 1 if anything differs that docs/migrating.md does not list.
"""
