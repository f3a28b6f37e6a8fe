"""Turns a recipe's blocks into the plain jobs that the training processes take."""

from dataclasses import fields
from typing import Any, TypeVar

from tokenloom.configs.schema import Recipe
from tokenloom.configs.training import StageBlock, SupervisedBlock
from tokenloom.storage.examples import Prepared, read_prepared
from tokenloom.tasks.data.chat import Prompter
from tokenloom.tasks.data.factory import DatasetFactory
from tokenloom.tasks.data.tokenizer_files import token_bytes, tokenizer_files
from tokenloom.tasks.data.vocabulary import Vocabulary
from tokenloom.tasks.folders import mixture_folder, run_folder
from tokenloom.tasks.train.feeds import ExampleFeed, MixtureFeed
from tokenloom.tasks.train.job import Feed, Learning, TrainJob
from tokenloom.tasks.train.packing import prepare_examples
from tokenloom.tasks.train.settings import Cadence, Computing, Optimizing, Schedule
from tokenloom.tasks.train.start import check_same_tokenizer, shape_of, start_of, start_prompter

T = TypeVar("T", bound=Any)


def settings_of(kind: type[T], block: StageBlock) -> T:
    """The block's keys that the dataclass names. One that this kind of block lacks keeps its default."""
    return kind(**{field.name: getattr(block, field.name) for field in fields(kind) if hasattr(block, field.name)})


def learning_of(recipe: Recipe, stage: str, prompter: Prompter) -> Learning:
    block: StageBlock = getattr(recipe, stage)
    shape, end_of_text = shape_of(recipe, stage, prompter.vocabulary.size), prompter.vocabulary.controls.end_of_text
    return Learning(
        folder=run_folder(recipe, stage),
        start=start_of(recipe, stage),
        shape=shape,
        seed=recipe.seed,
        end_of_text=end_of_text,
        files={"config.json": shape.to_config(end_of_text), **tokenizer_files(prompter)},
        optimizing=settings_of(Optimizing, block),
        computing=settings_of(Computing, block),
    )


def pretrain_job(recipe: Recipe) -> TrainJob:
    block, mixture = recipe.pretrain, mixture_folder(recipe)
    assert block
    check_same_tokenizer(recipe)
    manifest = mixture.finished_manifest()
    prompter = Prompter(Vocabulary(mixture.store.read_checked(mixture.tokenizer_key, manifest.tokenizer)), chat=False)
    steps = block.steps(manifest.rows, manifest.seq_len)
    return _job(recipe, "pretrain", prompter, MixtureFeed(mixture, manifest, block.batch_rows, steps, block.read_ahead))


def pack_conversations(recipe: Recipe) -> Prepared:
    block, start = recipe.sft, start_of(recipe, "sft")
    assert block and start
    data, vocabulary = DatasetFactory.create_dataset(block), start_prompter(start).vocabulary
    return prepare_examples(run_folder(recipe, "sft"), data, vocabulary, _sft_row(recipe), block.holdout, recipe.seed)


def sft_job(recipe: Recipe) -> TrainJob:
    block, start, folder = recipe.sft, start_of(recipe, "sft"), run_folder(recipe, "sft")
    prepared = read_prepared(folder)
    assert block and start and prepared
    prompter = Prompter(start_prompter(start).vocabulary, chat=True)
    end_of_text, rows = prompter.vocabulary.controls.end_of_text, prepared.rows["train"]
    feed = ExampleFeed(folder, end_of_text, block.batch_rows, _sft_row(recipe), block.epochs, recipe.seed, rows)
    return _job(recipe, "sft", prompter, feed)


def _sft_row(recipe: Recipe) -> int:
    assert recipe.sft
    context = shape_of(recipe, "sft").context
    return min(context, recipe.sft.seq_len or context)


def _job(recipe: Recipe, stage: str, prompter: Prompter, feed: Feed) -> TrainJob:
    block: SupervisedBlock = getattr(recipe, stage)
    schedule, cadence = settings_of(Schedule, block), settings_of(Cadence, block)
    learning = learning_of(recipe, stage, prompter)
    return TrainJob(learning, feed, schedule, cadence, token_bytes(prompter.vocabulary), block.peak_tflops)
