"""Commands under the proxies, temp folders and homes that shared machines set."""

import os
import socket
import tempfile
from unittest import mock

import pytest
from prefect.settings import PREFECT_API_URL, PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from support import cli, write_project

from tokenloom import RecipeError, TokenloomError
from tokenloom.cli import doctor
from tokenloom.flows.runtime import startup
from tokenloom.flows.runtime.server import api_obstacle, bypass_proxy, named_api


@pytest.fixture
def dead_proxy():
    """Every proxy variable names a port of ours at which nothing listens."""
    with socket.socket() as ours, mock.patch.dict(os.environ):
        ours.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            del os.environ[name]
        url = f"http://127.0.0.1:{ours.getsockname()[1]}"
        os.environ.update(HTTP_PROXY=url, https_proxy=url, ALL_PROXY=url, NO_PROXY="kept.invalid")
        yield url


@pytest.mark.server
@pytest.mark.usefixtures("dead_proxy")
def test_a_run_works_with_a_proxy_and_a_long_tmpdir(tmp_path):
    (temp := tmp_path / ("long" * 30)).mkdir()
    output = cli("run", write_project(tmp_path), env={"TMPDIR": str(temp), "PREFECT_HOME": str(tmp_path / "prefect")})
    assert "Model:" in output
    assert "Prefect has recorded only" not in output, "the events' websocket went to the proxy"


def test_a_named_server_on_loopback_is_reached_directly_and_nothing_else_is(api, dead_proxy):
    with temporary_settings({PREFECT_API_URL: api.url, PREFECT_CLIENT_MAX_RETRIES: 0}):
        assert doctor.prefect(None).outcome == "ok"
        with named_api() as url:
            assert url == api.url
    bypass_proxy("http://prefect.invalid:4200/api")
    assert os.environ["NO_PROXY"] == f"kept.invalid,{api.url.split('/')[2]}"
    with temporary_settings({PREFECT_API_URL: f"{dead_proxy}/api", PREFECT_CLIENT_MAX_RETRIES: 0}):
        assert "add 127.0.0.1 to NO_PROXY" in api_obstacle()


def test_doctor_fails_a_proxy_that_no_client_could_use(dead_proxy):
    os.environ["ALL_PROXY"] = dead_proxy.replace("http://", "gopher://me:secret@")
    with temporary_settings(restore_defaults=[PREFECT_API_URL]), pytest.raises(RecipeError) as raised:
        doctor.prefect(None)
    assert "Correct or unset HTTP_PROXY" in str(raised.value) and "secret" not in str(raised.value)


def test_a_long_tmpdir_with_no_other_folder_is_explained(tmp_path, monkeypatch):
    (temp := tmp_path / ("é" * 36)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temp))
    monkeypatch.setattr(startup, "_SHORT_FOLDERS", ["/proc/absent"])
    with pytest.raises(TokenloomError, match=f"{temp} is too long.*Set TMPDIR to a path of at most 70 bytes"):
        startup.start_forkserver()


@pytest.mark.slow
def test_a_home_that_cannot_be_written_is_explained(tmp_path, monkeypatch):
    """It lies below a file, since root may write to any folder."""
    monkeypatch.delenv("PREFECT_HOME")
    home = (recipe := write_project(tmp_path)) / "home"
    output = cli("run", recipe, env={"HOME": str(home)}, status=2)
    assert f"cannot keep its history in {home}/.prefect: Not a directory. Set PREFECT_HOME" in output
    assert "Warning" not in output
