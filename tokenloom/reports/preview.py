"""What `preview` prints."""

import itertools
import json

from tokenloom.configs.schema import Recipe
from tokenloom.reports.text import printable
from tokenloom.tasks.preview import preview


def print_preview(recipe: Recipe, stage: str, limit: int, as_json: bool) -> None:
    for example in itertools.islice(preview(recipe, stage), limit):
        if as_json:
            whole = "".join(text for text, _ in example.stretches)
            print(json.dumps({"text": whole, "supervised": [text for text, trained in example.stretches if trained]}))
        else:
            marked = "".join(f"⟦{text}⟧" if trained else text for text, trained in example.stretches)
            print(f"--- {printable(example.label)} (⟦supervised⟧)", printable(marked, keep="\n\t"), "", sep="\n")
