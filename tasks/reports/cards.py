"""A model's card: its scores, and what it was trained on and how. It is read from the store, and needs no recipe."""

import json
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from tokenloom.errors import DamagedError
from tokenloom.storage.evaluations import Evaluation, EvaluationFolder
from tokenloom.storage.mixtures import Manifest
from tokenloom.storage.runs import Snapshot, TrainFolder
from tokenloom.storage.stages import Binding
from tokenloom.tasks.common.text import escaped, share_rows, table
from tokenloom.tasks.data.tokenizer import Vocabulary
from tokenloom.tasks.train.lineage import Ancestor, decontaminated_against, lineage, mixtures_of, samples_of

_LICENCES_SHOWN = 8

_SPM = "For fill-in-the-middle, give it the suffix before the prefix (SPM), as `llama-server --spm-infill` does."


def model_card(folder: TrainFolder, model: Snapshot, evaluation: Evaluation | None = None) -> str:
    """Returns a model's README.md. Without an `evaluation`, the stored one is used if it is of these very weights."""
    stages = lineage(folder, model)
    mixtures = mixtures_of(stages)
    with suppress(DamagedError):  # a card with less in it is no reason to withhold a model
        evaluation = evaluation or EvaluationFolder.at(folder.store, folder.run).current()
    bindings = [*(binding for _, binding in mixtures.values()), *samples_of(stages).values()]
    bindings += [stage.binding for stage in stages]
    settings = {key: value for binding in bindings for key, value in binding.settings.items()}
    parts = [
        _metadata(folder, stages, bindings),
        "# " + escaped(f"{folder.run}/{folder.stage}"),
        f"Trained with Tokenloom. `transformers` loads this folder. The model's digest is `{model.digest}`.",
        *([_SPM] if Vocabulary(folder.store.read(folder.key("model/tokenizer.json"))).suffix_first else []),
        "## Scores",
        *_scores(evaluation, model.digest),
        "## Training",
        _training(stages),
        *(part for name, each in mixtures.items() for part in _mixture(name, *each)),
        "## Licences",
        "No licence has been chosen for these weights. Before you publish them, check the terms of the data and of "
        "any model named above, and add `license` to this card's metadata.",
        *(_licences(manifest) for manifest, _ in mixtures.values()),
        "## Settings",
        table(("key", "value"), [(key, _shown(value)) for key, value in settings.items()], left=2),
    ]
    return "\n\n".join(parts) + "\n"


def _metadata(folder: TrainFolder, stages: Sequence[Ancestor], bindings: Sequence[Binding]) -> str:
    """Returns the front matter, which the Hub reads. JSON's values are YAML's too."""
    hubs = [value for binding in bindings for key, value in binding.settings.items() if key.endswith(".hub")]
    loaded = stages[0].binding.inputs.get("model.load") if stages else None
    fields = {
        "library_name": "transformers",
        "pipeline_tag": "image-text-to-text" if folder.stage.startswith("vlm") else "text-generation",
        "tags": ["tokenloom"],
        "datasets": list(dict.fromkeys(hubs)),
        "base_model": loaded and not posixpath.isabs(loaded.location) and loaded.location.partition("@")[0],
    }
    return "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in fields.items() if value), "---"])


def _scores(evaluation: Evaluation | None, digest: str) -> list[str]:
    own = next((model for model in evaluation.models if model.digest == digest), None) if evaluation else None
    if not (evaluation and own):
        return ["None yet. `tokenloom evaluate` adds them here."]
    rows = [(score.name, str(score)) for score in own.scores]
    return [
        table(("", "score"), rows),
        *map(escaped, own.caveats),
        escaped(" ".join([evaluation.method, *own.notes, *own.warnings])),
    ]


def _training(stages: Sequence[Ancestor]) -> str:
    def origins(binding: Binding) -> str:
        return "; ".join(f"{key.partition('.')[2] or key}: {_origin(binding, key)}" for key in binding.inputs)

    rows = [(name, origins(binding), "", "") for name, binding in samples_of(stages).items()]
    for stage in stages:
        rows.append(
            (stage.name, origins(stage.binding), f"{stage.state.step:,}", f"{sum(stage.state.tokens.values()):,}")
        )
    return table(("stage", "made from", "steps", "trained tokens"), rows, left=2)


def _mixture(name: str, manifest: Manifest, binding: Binding) -> Iterator[str]:
    total, rows = sum(manifest.quotas.values()), []
    for source, each in manifest.sources.items():
        key = f"mixture.sources.{source}.dataset"
        counts = f"{each.quota / total:.2%}", f"{each.tokens:,}", f"{each.documents:,}", f"{each.epochs:.2f}"
        rows.append((source, _origin(binding, key), *counts))
    yield f"### Mixture {escaped(name)}"
    yield table(("source", "data", "share", "tokens", "documents", "epochs"), rows, left=2)
    if line := [f"{source} {each.line_epochs:.2f}" for source, each in manifest.sources.items() if each.line_epochs]:
        yield escaped(f"Epochs with the mixtures that it continues: {', '.join(line)}.")
    sets = ", ".join(dict.fromkeys([*binding.kept_out, *decontaminated_against(binding)]))
    yield escaped(
        f"It was decontaminated against {sets}." if sets else "It was not decontaminated against any evaluation set."
    )


def _licences(manifest: Manifest) -> str:
    rows = [
        (name, label, share)
        for name, source in manifest.sources.items()
        for label, _, share in share_rows(source.licenses, _LICENCES_SHOWN)
    ]
    return table(("source", "licence type, as its records give it", "share of its tokens"), rows, left=2)


def _origin(binding: Binding, key: str) -> str:
    """Names an input. Cards get published, so of a path or a URL, which may hold a secret, it gives only the file."""
    location = binding.inputs[key].location if key in binding.inputs else ""
    if key == "mixture" or key.endswith((".from", ".sample")):
        return location.partition("/")[2]
    return ", ".join(dict.fromkeys(map(_public, location.split(", "))))


def _public(location: str) -> str:
    if "://" in location:
        url = urlsplit(location)
        return posixpath.basename(url.path) or url.hostname or ""
    return posixpath.basename(location) if posixpath.isabs(location) else location


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
