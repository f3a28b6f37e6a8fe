"""The Prefect server that Tokenloom embeds. This runs in a child process, which `server.py` calls."""

# ruff: noqa: E402
from tokenloom.flows.runtime.startup import set_prefect_defaults

set_prefect_defaults()

import fcntl
import os
import socket
import threading
import time

import uvicorn
from prefect.context import refresh_global_settings_context
from prefect.server.api.server import create_app
from prefect.settings import get_current_settings

from tokenloom.errors import RecipeError, TokenloomError
from tokenloom.flows.runtime.server import HOME_LOCK, claim_port, writable_home
from tokenloom.tasks.common.resources import collect_rarely


def start(ui_port: int | None = None) -> str:
    """Starts the server in a thread, and returns its API's URL. With `ui_port` it also has a UI and a scheduler."""
    collect_rarely()
    try:
        listener = socket.create_server(("127.0.0.1", ui_port or 0))
    except OSError as error:
        raise RecipeError(f"Port {ui_port} cannot be used: {error.strerror}. Give another with --port.") from None
    if ui_port is None:  # this takes a second, for forms that only the UI shows
        os.environ.setdefault("PREFECT_API_BLOCKS_REGISTER_ON_START", "false")
    home, port = writable_home(), listener.getsockname()[1]
    origin = f"http://127.0.0.1:{port}"
    with open(home / HOME_LOCK, "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two first starts would both create the tables
        os.environ.update(
            PREFECT_SERVER_API_AUTH_STRING=claim_port(get_current_settings(), port),
            PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS=origin,
            PREFECT_SERVER_UI_API_URL="/api",
            PREFECT_UI_URL=origin,
        )
        refresh_global_settings_context()  # for every thread, since a websocket looks the secret up anew
        app = create_app(ephemeral=ui_port is None, final=True)
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="on"))
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        while not server.started:
            if not thread.is_alive():
                raise TokenloomError(
                    "The embedded Prefect server did not start, for the reason above. "
                    "Set PREFECT_HOME to an empty folder, or PREFECT_API_URL to a server of your own."
                )
            time.sleep(0.02)
    return f"{origin}/api"
