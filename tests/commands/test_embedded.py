"""The embedded server goes on with the history that it finds."""

import os
import sqlite3
import subprocess
import sys
import time
import uuid
from contextlib import closing

import pytest
from support import wait_for

from benchmarks.services.orchestration import answered, prefect_server

pytestmark = pytest.mark.server


def test_an_older_database_is_migrated_and_its_automations_still_fire(tmp_path):
    with prefect_server(tmp_path) as api:
        flow = answered("POST", f"{api.url}/flows/", {"name": "watched"}).json()
        deployment = answered("POST", f"{api.url}/deployments/", {"name": "paged", "flow_id": flow["id"]}).json()
        trigger = {"type": "event", "expect": ["rung"], "posture": "Reactive", "threshold": 1, "within": 0}
        action = {"type": "run-deployment", "source": "selected", "deployment_id": deployment["id"]}
        answered("POST", f"{api.url}/automations/", {"name": "mine", "trigger": trigger, "actions": [action]})
    newest = schema_version(tmp_path)
    downgrade = [sys.executable, "-m", "prefect", "server", "database", "downgrade", "--yes"]
    subprocess.run(downgrade, env=os.environ | {"PREFECT_HOME": str(tmp_path)}, check=True)
    assert schema_version(tmp_path) != newest

    def has_fired():
        event = {"id": str(uuid.uuid4()), "occurred": time.time(), "event": "rung"}
        answered("POST", f"{api.url}/events", [event | {"resource": {"prefect.resource.id": "bell"}}])
        return answered("POST", f"{api.url}/flow_runs/count", {}).json()

    with prefect_server(tmp_path) as api:
        assert schema_version(tmp_path) == newest
        wait_for(has_fired, seconds=60, every=0.5)


def schema_version(home):
    with closing(sqlite3.connect(home / "prefect.db")) as database:
        return database.execute("SELECT version_num FROM alembic_version").fetchall()
