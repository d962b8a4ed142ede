import logging

import pytest

for module in ("onnxscript", "onnxruntime"):
    pytest.importorskip(module, reason="needs the export extra")


@pytest.fixture(scope="package", autouse=True)
def no_structured_trace():
    """pytest gives a handler to each logger that does not propagate, and tracing then crawls."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda handler: None)
        patch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
        yield
