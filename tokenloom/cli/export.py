"""`tokenloom export`, which writes a model or a mixture in another tool's format."""

import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokenloom.cli.arguments import Overrides, RecipeName, load_existing, stage_named
from tokenloom.errors import RecipeError
from tokenloom.tasks.common.text import size_text

if TYPE_CHECKING:
    from tokenloom.configs.schema import Recipe

app = typer.Typer()


@app.command(rich_help_panel="Use a model")
def export(
    recipe: RecipeName,
    overrides: Overrides = None,
    gguf: Annotated[str | None, typer.Option(metavar="FILE", help="Write the newest model for llama.cpp.")] = None,
    stage: Annotated[str | None, typer.Option(help="Write this stage's model, or `loaded` for model.load.")] = None,
    megatron: Annotated[str | None, typer.Option(metavar="FOLDER", help="Write each source as .bin and .idx.")] = None,
) -> None:
    """Write the newest model as GGUF, or the mixture's sources for Megatron."""
    if gguf is None and (megatron is None or stage):
        raise RecipeError("Give --gguf FILE for a model, or --megatron FOLDER without --stage for the mixture.")
    loaded, _ = load_existing(recipe, overrides)
    if gguf is not None:
        _export_model(loaded, stage and stage_named(stage), gguf)
    if megatron is not None:
        _export_mixture(loaded, megatron)


def _local_path(option: str, given: str) -> Path:
    if not given or "://" in given:
        raise RecipeError(f"{option} is {given!r}. Give a path on this machine.")
    return Path(given).expanduser().absolute()


def _export_model(recipe: "Recipe", stage: str | None, file: str) -> None:
    from tokenloom.configs.schema import VISION_STAGES
    from tokenloom.storage.runs import train_folder
    from tokenloom.tasks.model.sources import Pretrained
    from tokenloom.tasks.train.start import Start, finished_stage
    from tokenloom.tasks.train.tokenizer_files import start_prompter

    if not find_spec("gguf"):
        raise RecipeError("--gguf needs the package `gguf`. Install Tokenloom with its extra `gguf`.")
    path = _local_path("--gguf", file)
    source: Start
    if recipe.model.load and (stage == "loaded" or not (stage or recipe.model_stages)):
        stage, source = "loaded", Pretrained(recipe.model.load, recipe.model.revision)
    elif (stage := finished_stage(recipe, stage)) in VISION_STAGES:
        raise RecipeError(f"The {stage} model has a vision encoder, which --gguf cannot write. Export a text model.")
    else:
        source = train_folder(recipe, stage)
    from tokenloom.tasks.export.gguf import export_gguf, modelfile_of

    prompter = start_prompter(source)
    for warning in export_gguf(source, prompter, f"{recipe.name}-{stage}", path):
        print(f"Warning: {warning}", file=sys.stderr)
    print(f"Wrote the {stage} model to {path}, of {size_text(path.stat().st_size)}. To serve it:")
    print(f"  llama-server -m {shlex.quote(str(path))}{' --spm-infill' * prompter.vocabulary.suffix_first}")
    print(f"  ollama create {recipe.name} -f {shlex.quote(str(modelfile_of(path)))}")


def _export_mixture(recipe: "Recipe", folder: str) -> None:
    from tokenloom.storage.mixtures import mixture_folder
    from tokenloom.tasks.export.megatron import export_megatron
    from tokenloom.tasks.stages.registry import required_stage

    required_stage(recipe, "mixture")
    tokens = export_megatron(mixture_folder(recipe), path := _local_path("--megatron", folder))
    total = sum(tokens.values())
    blend = [word for prefix, count in tokens.items() for word in (f"{count / total:g}", str(prefix))]
    print(f"Wrote {total:,} tokens and their tokenizer to {folder}. To blend them as the mixture does, give Megatron:")
    print(f"  --data-path {shlex.join(blend)}")
    print(f"  --tokenizer-type HuggingFaceTokenizer --tokenizer-model {shlex.quote(str(path))}")
