import pytest

from gateway.config.live import StoreConfig


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    is_local = request.param == "sqlite"
    given = f"sqlite:///{tmp_path}/a b/r.db" if is_local else request.getfixturevalue("postgres").new_database()
    return StoreConfig(url=given).url
