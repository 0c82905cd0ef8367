import pytest

from tests.support.ingest import parse_log


@pytest.fixture
def parse_content(tmp_path):
    """Parse a log file that has the given text or bytes."""

    def write_and_parse(content, name="log", **settings):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return parse_log(path, **settings)

    return write_and_parse
