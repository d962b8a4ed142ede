import pytest

from tests.io.samples import FILES


@pytest.fixture
def file(tmp_path):
    """Writes `content`, or else the sample of that name, and gives its path."""

    def write(name, content=None):
        content = FILES[name] if content is None else content
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
