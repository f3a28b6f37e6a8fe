"""Binds a stage's name to its settings and inputs, and refuses the name for any others."""

from collections.abc import Iterator

from tokenloom.configs.blocks import DatasetBlock
from tokenloom.configs.errors import RecipeError
from tokenloom.configs.mixture import MixtureBlock
from tokenloom.configs.schema import Recipe
from tokenloom.configs.settings import changed_settings, stage_settings
from tokenloom.storage.records import fingerprint
from tokenloom.storage.stages import Binding, Input
from tokenloom.storage.store import Stamp
from tokenloom.tasks.data.factory import DatasetFactory
from tokenloom.tasks.folders import mixture_folder, stage_folder, start_folder
from tokenloom.tasks.mixture.tokenizer import load_tokenizer


def bind(recipe: Recipe, stage: str) -> None:
    folder = stage_folder(recipe, stage)
    if not folder.binding():
        folder.bind(Binding(stage_settings(recipe, stage), dict(_inputs(recipe, stage, {}))))
    check_binding(recipe, stage)


def check_binding(recipe: Recipe, stage: str, inputs: bool = True) -> None:
    """Raise if the stage's folder was made otherwise. A model or mixture that is not finished is not compared yet."""
    folder = stage_folder(recipe, stage)
    if not (stored := folder.binding()):
        return
    changes = changed_settings(recipe, stage, stored.settings)
    if inputs and not changes:
        for key, now in _inputs(recipe, stage, stored.inputs):
            if (before := stored.inputs.get(key)) is None or before.digest != now.digest:
                was = f" (it was {before.location})" if before and before.location != now.location else ""
                changes.append(f"{key}: {now.location} is not what this stage was made from{was}")
    if changes:
        start = recipe.start_of(stage) if stage != "mixture" else None
        rename = (
            "give `mixture.name` another name"
            if stage == "mixture"
            else "give the recipe another `name`" + (f", with `{stage}.from: {'/'.join(start)}`" if start else "")
        )
        raise RecipeError(
            "\n  ".join([f"{folder.location} was made with other settings:", *changes])
            + f"\nNothing was changed. Either {rename}, or use `tokenloom run` with --restart {stage}, "
            "which sets this stage and those after it aside."
        )


def _inputs(recipe: Recipe, stage: str, stored: dict[str, Input]) -> Iterator[tuple[str, Input]]:
    block = getattr(recipe, stage)
    if stage == "mixture":
        yield from _mixture_inputs(block, stored)
        return
    if (start := start_folder(recipe, stage)) and (model := start.model()):
        yield f"{stage}.from", Input(start.folder, model.digest)
    if stage != "pretrain":
        yield f"{stage}.dataset", Input(_location(block.dataset), DatasetFactory.create_dataset(block).digest())
    elif manifest := (mixture := mixture_folder(recipe)).manifest():
        yield "mixture", Input(mixture.folder, manifest.digest)


def _mixture_inputs(mixture: MixtureBlock, stored: dict[str, Input]) -> Iterator[tuple[str, Input]]:
    """A mixture freezes its inputs, so one is looked at again only if the recipe now gives it another location."""

    def moved(key: str, location: str) -> bool:
        return key not in stored or stored[key].location != location

    if (load := mixture.tokenizer.load) and moved(key := "mixture.tokenizer.load", load):
        yield key, Input(load, Stamp.of_bytes(load_tokenizer(load)).sha256)
    for name, source in mixture.sources.items():
        if moved(key := f"mixture.sources.{name}.dataset", location := _location(source.dataset)):
            files = DatasetFactory.create_dataset(source).files()
            yield key, Input(location, fingerprint([(file.name, file.size) for file in files]))


def _location(dataset: DatasetBlock) -> str:
    return dataset.hub or ", ".join(dataset.files or ())
