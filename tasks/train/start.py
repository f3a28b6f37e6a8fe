"""The model that a stage starts from: an earlier stage's, one of its checkpoints, `model.load`, or fresh weights."""

from collections.abc import Sequence
from dataclasses import astuple, replace

from tokenloom.configs.errors import RecipeError, blaming
from tokenloom.configs.schema import Recipe
from tokenloom.configs.tuning import DEFAULT_ENCODER
from tokenloom.storage.runs import Checkpoint, RunFolder
from tokenloom.storage.store import Store
from tokenloom.tasks.data.chat import Prompter
from tokenloom.tasks.data.tokenizer_files import read_prompter
from tokenloom.tasks.data.vocabulary import Vocabulary
from tokenloom.tasks.folders import mixture_folder
from tokenloom.tasks.mixture.tokenizer import load_tokenizer
from tokenloom.tasks.model.shape import Shape
from tokenloom.tasks.model.sight import Sight
from tokenloom.tasks.model.sources import Pretrained, PretrainedEncoder, read_shape, read_sight

Start = RunFolder | Checkpoint | Pretrained


def start_of(recipe: Recipe, stage: str) -> Start | None:
    if before := recipe.start_of(stage):
        folder = RunFolder.at(Store(recipe.store), *before)
        step = recipe.pretrain.from_step if recipe.pretrain and stage == "pretrain" else None
        return Checkpoint(folder, step) if step else folder
    return Pretrained(recipe.model.load, recipe.model.revision) if recipe.model.load else None


def start_prompter(start: Start) -> Prompter:
    """A loaded model gets the control tokens that it lacks, and is prompted as a chat model if it has a template."""
    if not isinstance(start, Pretrained):
        return read_prompter(start)
    start.read_model("tokenizer.json")
    return read_prompter(start, load_tokenizer(str(start.folder)))


def stage_prompter(recipe: Recipe, stage: str, before: Prompter | None = None) -> Prompter:
    """How a stage after pretraining formats its examples, given the prompter of the model `before` it."""
    if not before:
        start = start_of(recipe, stage)
        assert start
        before = start_prompter(start)
    template = before.template if getattr(recipe, stage).chat_template == "own" else None
    return Prompter(before.vocabulary, before.chat or stage != "rl", template)


def encoder_of(recipe: Recipe, stage: str) -> PretrainedEncoder | None:
    """The vision encoder that the stage adds to its starting model, if any."""
    return PretrainedEncoder(getattr(recipe, stage).encoder or DEFAULT_ENCODER) if recipe.adds_encoder(stage) else None


def sight_of(recipe: Recipe, stage: str, image_id: int, pending: Sequence[str] = ()) -> Sight:
    """How the model of a vision stage sees. The stages that are `pending` have no model yet."""
    before, start = recipe.start_of(stage), start_of(recipe, stage)
    if encoder := encoder_of(recipe, stage):
        with blaming(f"{stage}.encoder"):
            return encoder.sight(image_id, getattr(recipe, stage).image_size)
    assert before and start
    if before[0] == recipe.name and before[1] in pending:
        return sight_of(recipe, before[1], image_id, pending)
    return read_sight(start)


def row_length(recipe: Recipe, stage: str, pending: Sequence[str] = ()) -> int:
    """Of a stage that packs conversations."""
    context = shape_of(recipe, stage, pending=pending).context
    return min(context, getattr(recipe, stage).seq_len or context)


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
