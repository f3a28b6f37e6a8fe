"""Turns a recipe's blocks into the plain jobs that the training processes take."""

from collections.abc import Sequence

from tokenloom.configs.errors import RecipeError
from tokenloom.configs.schema import Recipe
from tokenloom.configs.training import StageBlock, SupervisedBlock
from tokenloom.storage.examples import Prepared, read_prepared
from tokenloom.tasks.data.chat import Prompter
from tokenloom.tasks.data.factory import DatasetFactory
from tokenloom.tasks.data.tokenizer_files import read_prompter, tokenizer_files
from tokenloom.tasks.data.vocabulary import Vocabulary
from tokenloom.tasks.folders import mixture_folder, run_folder, start_folder
from tokenloom.tasks.mixture.tokenizer import load_tokenizer
from tokenloom.tasks.model.shape import Shape, read_shape
from tokenloom.tasks.train.feeds import ExampleFeed, MixtureFeed
from tokenloom.tasks.train.job import Feed, Learning, TrainJob
from tokenloom.tasks.train.packing import prepare_examples


def fresh_shape(recipe: Recipe, vocab_size: int) -> Shape:
    """The shape of a model that is pretrained from fresh weights. Its context is a row of the mixture."""
    assert recipe.mixture
    model = recipe.model
    sizes = model.model_dump()
    sizes["kv_heads"] = model.kv_heads or model.heads
    sizes["ffn_width"] = model.ffn_width or -(-model.width * 8 // (3 * 64)) * 64
    return Shape(vocab_size, recipe.mixture.seq_len, **sizes)


def context_of(recipe: Recipe, stage: str, pending: Sequence[str] = ()) -> int:
    """The context of the stage's model: that of its start, or the mixture's rows if they are longer."""
    rows = recipe.mixture.seq_len if recipe.mixture and stage == "pretrain" else 0
    start, folder = recipe.start_of(stage), start_folder(recipe, stage)
    if start and start[0] == recipe.name and start[1] in pending:
        return context_of(recipe, start[1], pending)
    return max(rows, read_shape(folder).context) if folder else rows


def learning_of(recipe: Recipe, stage: str, prompter: Prompter, threads: int | None = None) -> Learning:
    block: StageBlock = getattr(recipe, stage)
    return Learning(
        folder=run_folder(recipe, stage),
        start=start_folder(recipe, stage) or fresh_shape(recipe, prompter.vocabulary.size),
        context=context_of(recipe, stage),
        seed=recipe.seed,
        end_of_text=prompter.vocabulary.controls.end_of_text,
        tokenizer_files=tokenizer_files(prompter),
        learning_rate=block.learning_rate,
        weight_decay=block.weight_decay if isinstance(block, SupervisedBlock) else 0.0,
        grad_clip=block.grad_clip,
        micro_rows=block.micro_rows,
        device=block.device,
        threads=block.threads or threads,
    )


def check_same_tokenizer(recipe: Recipe, stored: bool = True) -> None:
    """Pretraining from another model needs the mixture in that model's tokens.

    Unless the mixture's tokenizer is `stored`, this goes by the recipe. Only the size is known of an untrained one.
    """
    assert recipe.mixture
    mixture, start = mixture_folder(recipe), start_folder(recipe, "pretrain")
    if not start:
        return
    theirs, wanted = read_prompter(start).vocabulary, recipe.mixture.tokenizer
    if stored:
        same = theirs.entries == Vocabulary(mixture.store.read(mixture.tokenizer_key)).entries
    elif wanted.load:
        same = theirs.entries == Vocabulary(load_tokenizer(wanted.load)).entries
    else:
        same = wanted.train is not None and theirs.size <= wanted.train.vocab_size
    if not same:
        raise RecipeError(
            f"pretrain.from names a model whose tokenizer is not that of the mixture {recipe.mixture_name}. Build a "
            f"mixture with mixture.tokenizer.load set to {start.store.location(start.key('model/tokenizer.json'))}."
        )


def pretrain_job(recipe: Recipe) -> TrainJob:
    assert recipe.pretrain
    check_same_tokenizer(recipe)
    mixture = mixture_folder(recipe)
    manifest = mixture.finished_manifest()
    prompter = Prompter(Vocabulary(mixture.store.read_checked(mixture.tokenizer_key, manifest.tokenizer)), chat=False)
    feed = MixtureFeed(mixture, manifest, recipe.pretrain.batch_rows)
    return _job(recipe.pretrain, learning_of(recipe, "pretrain", prompter), feed)


def pack_conversations(recipe: Recipe) -> Prepared:
    block, start = recipe.sft, start_folder(recipe, "sft")
    assert block and start
    data, vocabulary = DatasetFactory.create_dataset(block), read_prompter(start).vocabulary
    return prepare_examples(
        run_folder(recipe, "sft"), data, vocabulary, read_shape(start).context, block.holdout, recipe.seed
    )


def sft_job(recipe: Recipe) -> TrainJob:
    block, start, prepared = recipe.sft, start_folder(recipe, "sft"), read_prepared(run_folder(recipe, "sft"))
    assert block and start and prepared
    learning = learning_of(recipe, "sft", Prompter(read_prompter(start).vocabulary, chat=True))
    rows = prepared.rows["train"]
    return _job(
        block,
        learning,
        ExampleFeed(learning.folder, learning.end_of_text, block.batch_rows, block.epochs, recipe.seed, rows),
    )


def _job(block: SupervisedBlock, learning: Learning, feed: Feed) -> TrainJob:
    return TrainJob(
        learning, feed, block.warmup, block.checkpoint_every, block.keep_checkpoints, block.eval_every, block.eval_rows
    )
