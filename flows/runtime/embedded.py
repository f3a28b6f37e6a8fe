"""The Prefect server that a command embeds. This runs in a child process, which `server.py` starts and calls."""

import fcntl
import os
import socket
import threading
import time

from tokenloom.errors import RecipeError, TokenloomError
from tokenloom.flows.runtime.secret import claim_port
from tokenloom.flows.runtime.server import HOME_LOCK, set_prefect_defaults, writable_home
from tokenloom.tasks.common.resources import collect_rarely, imported_for_good


def start_unless_named(is_away: bool = False) -> str:
    """Returns the URL of the user's server, unless there is none or it `is_away`: then one is embedded here."""
    os.environ.setdefault("PREFECT_API_BLOCKS_REGISTER_ON_START", "false")  # a second, for forms that only the UI shows
    set_prefect_defaults()
    collect_rarely()
    if (named := imported_for_good("prefect.settings").get_current_settings().api.url) and not is_away:
        return named
    imported_for_good("prefect.server.api.server")
    return _serve(socket.create_server(("127.0.0.1", 0)), api_only=True)


def start_with_ui(port: int) -> str:
    """Embeds a server with a UI and a scheduler in this process, and returns its URL."""
    set_prefect_defaults()
    collect_rarely()
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise RecipeError(f"Port {port} cannot be used: {error.strerror}. Give another with --port.") from None
    os.environ["PREFECT_SERVER_UI_API_URL"] = "/api"
    return _serve(listener, api_only=False)


def _serve(listener: socket.socket, api_only: bool) -> str:
    import uvicorn
    from prefect.context import refresh_global_settings_context
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings

    home, port = writable_home(), listener.getsockname()[1]
    origin = f"http://127.0.0.1:{port}"
    with open(home / HOME_LOCK, "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two first starts would both create the tables
        os.environ.update(
            PREFECT_SERVER_API_AUTH_STRING=claim_port(get_current_settings(), port),
            PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS=origin,
            PREFECT_UI_URL=origin,
        )
        refresh_global_settings_context()  # for every thread, since a websocket looks the secret up anew
        app = create_app(ephemeral=api_only, final=True)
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
