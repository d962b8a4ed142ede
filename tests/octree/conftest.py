import pytest

pytest.register_assert_rewrite("tests.octree.oracle")
