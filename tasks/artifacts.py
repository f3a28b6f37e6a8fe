"""A training stage's Prefect artifacts."""

import base64
import re
from typing import Any

from prefect.artifacts import create_image_artifact, create_markdown_artifact, create_table_artifact

from tokenloom.storage.runs import RunFolder


class Artifacts:
    """Each has the key RUN-STAGE-NAME, under which the UI shows the newest."""

    def __init__(self, folder: RunFolder, when: str) -> None:
        stage = folder.folder.removeprefix("runs/")
        self._key, self._description = re.sub("[^a-z0-9]+", "-", stage.lower()), f"{stage} at {when}"

    def picture(self, name: str, png: bytes) -> None:
        url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        create_image_artifact(url, f"{self._key}-{name}", self._description)

    def table(self, name: str, rows: list[dict[str, Any]]) -> None:
        create_table_artifact(rows, f"{self._key}-{name}", self._description)

    def page(self, name: str, markdown: str) -> None:
        create_markdown_artifact(markdown, f"{self._key}-{name}", self._description)
