import pytest
from prefect_world import whole_server


@pytest.fixture(scope="module")
def standing(tmp_path_factory):
    with whole_server(tmp_path_factory.mktemp("standing")) as world:
        yield world


@pytest.fixture
def world(standing, monkeypatch, tmp_path):
    """The commands of this test use the server, in a folder of their own."""
    monkeypatch.setenv("PREFECT_API_URL", standing.url)
    monkeypatch.chdir(tmp_path)
    return standing
