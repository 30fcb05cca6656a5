import pytest


@pytest.fixture(autouse=True)
def private_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("RUSHLIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
