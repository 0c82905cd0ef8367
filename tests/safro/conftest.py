import pytest

from tests.support.bundles import create_lake


@pytest.fixture
def lake(tmp_path):
    return create_lake(tmp_path / "lake")
