"""The design that accepts every problem on every GPU, so that any other may decline or fail."""
