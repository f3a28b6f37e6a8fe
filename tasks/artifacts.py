"""A stage's Prefect artifacts."""

import base64
import re
from contextlib import suppress
from typing import Any, cast
from uuid import UUID

from prefect.artifacts import (
    create_image_artifact,
    create_markdown_artifact,
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)

from tokenloom.storage.stages import StageFolder
from tokenloom.tasks import markdown


class Artifacts:
    """Each has the key RUN-STAGE-NAME, under which the UI shows the newest."""

    def __init__(self, folder: StageFolder, when: str) -> None:
        stage = folder.folder.removeprefix("runs/")
        self._key, self._description = _key(stage), markdown.text(f"{stage} at {when}")

    def picture(self, name: str, png: bytes) -> None:
        url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        create_image_artifact(url, f"{self._key}-{name}", self._description)

    def table(self, name: str, rows: list[dict[str, Any]]) -> None:
        create_table_artifact(rows, f"{self._key}-{name}", self._description)

    def page(self, name: str, content: str) -> None:
        create_markdown_artifact(content, f"{self._key}-{name}", self._description)


class ProgressArtifacts:
    """A bar in the UI for each one in the terminal."""

    def __init__(self, name: str, stage: str) -> None:
        self._name, self._stage = name, stage
        self._ids: dict[str, UUID] = {}

    def __call__(self, label: str, share: float, text: str) -> None:
        percent, description = round(100 * share, 1), markdown.text(f"{label}: {text}")
        with suppress(Exception):  # a bar that cannot be shown now is no reason to stop
            if label in self._ids:
                update_progress_artifact(self._ids[label], percent, description)
            else:
                key = _key("-".join([self._name, *dict.fromkeys([self._stage, label]), "progress"]))
                self._ids[label] = cast(UUID, create_progress_artifact(percent, key, description))


def _key(name: str) -> str:
    return re.sub("[^a-z0-9]+", "-", name.lower())
