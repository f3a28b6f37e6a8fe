"""The model that a stage starts from: an earlier stage's, one of its checkpoints, `model.load`, or fresh weights."""

import json
from collections.abc import Sequence
from dataclasses import astuple, replace

from tokenloom.configs.errors import RecipeError
from tokenloom.configs.schema import Recipe
from tokenloom.storage.runs import Checkpoint, RunFolder
from tokenloom.storage.store import Store
from tokenloom.tasks.data.chat import Prompter
from tokenloom.tasks.data.tokenizer_files import read_prompter
from tokenloom.tasks.data.vocabulary import Vocabulary
from tokenloom.tasks.folders import mixture_folder
from tokenloom.tasks.mixture.tokenizer import load_tokenizer
from tokenloom.tasks.model.shape import Shape
from tokenloom.tasks.model.sources import Pretrained, read_shape

Start = RunFolder | Checkpoint | Pretrained


def start_of(recipe: Recipe, stage: str) -> Start | None:
    if before := recipe.start_of(stage):
        folder = RunFolder.at(Store(recipe.store), *before)
        step = recipe.pretrain.from_step if recipe.pretrain and stage == "pretrain" else None
        return Checkpoint(folder, step) if step else folder
    return Pretrained(recipe.model.load, recipe.model.revision) if recipe.model.load else None


def start_prompter(start: Start) -> Prompter:
    """A loaded model gets the control tokens that it lacks, and is prompted as a chat model if it knows ChatML."""
    if not isinstance(start, Pretrained):
        return read_prompter(start)
    start.read_model("tokenizer.json")
    files = start.read_model(*{"tokenizer_config.json", "chat_template.jinja"}.intersection(start.model_files()))
    template = files.get("chat_template.jinja") or json.loads(files.get("tokenizer_config.json", "{}")).get(
        "chat_template"
    )
    return Prompter(Vocabulary(load_tokenizer(str(start.folder))), chat="<|im_start|>" in str(template))


def shape_of(recipe: Recipe, stage: str, vocab_size: int = 0, pending: Sequence[str] = ()) -> Shape:
    """The shape of the stage's model: its start's, grown to the tokenizer and to the mixture's rows.

    The stages that are `pending` have no model yet, so theirs follows from the recipe.
    """
    rows = recipe.mixture.seq_len if recipe.mixture and stage == "pretrain" else 0
    before, start = recipe.start_of(stage), start_of(recipe, stage)
    if before and before[0] == recipe.name and before[1] in pending:
        return shape_of(recipe, before[1], vocab_size, pending)
    if start:
        shape = read_shape(start)
        return replace(shape, vocab_size=max(vocab_size, shape.vocab_size), context=max(rows, shape.context))
    model = recipe.model
    sizes = model.model_dump(exclude={"load", "revision"})
    sizes["kv_heads"] = model.kv_heads or model.heads
    sizes["ffn_width"] = model.ffn_width or -(-model.width * 8 // (3 * 64)) * 64
    return Shape(vocab_size, rows, head_width=model.width // model.heads, **sizes)


def check_same_tokenizer(recipe: Recipe, stored: bool = True) -> None:
    """Pretraining from another model needs the mixture in that model's tokens.

    Unless the mixture's tokenizer is `stored`, this goes by the recipe. One that is still to be trained has at most
    `vocab_size` entries, and the control tokens first.
    """
    assert recipe.mixture
    mixture, start = mixture_folder(recipe), start_of(recipe, "pretrain")
    if not start:
        return
    theirs, wanted = start_prompter(start).vocabulary, recipe.mixture.tokenizer
    if stored:
        same = theirs.entries == Vocabulary(mixture.store.read(mixture.tokenizer_key)).entries
    elif wanted.train:
        controls = astuple(theirs.controls)
        same = theirs.size <= wanted.train.vocab_size and max(controls) < len(controls)
    else:
        same = theirs.entries == Vocabulary(load_tokenizer(str(wanted.load))).entries
    if not same:
        key = "model.load" if isinstance(start, Pretrained) else "pretrain.from"
        raise RecipeError(
            f"{key} names a model whose tokenizer is not that of the mixture {recipe.mixture_name}. Build a mixture "
            f"with mixture.tokenizer.load set to {start.location}{'/model' if isinstance(start, RunFolder) else ''}."
        )
