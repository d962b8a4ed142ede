import sys

import pytest

from tools.compare_with_2x.vision import missing_modules


@pytest.fixture
def vision(monkeypatch):
    """torchvision, or where it is not installed a stand-in."""
    for name, module in missing_modules().items():
        monkeypatch.setitem(sys.modules, name, module)
