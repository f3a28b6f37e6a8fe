"""Turns a recipe's blocks into the plain jobs that the training processes take."""

import time
from collections import deque
from dataclasses import fields, replace
from typing import Any, TypeVar

from tokenloom.configs.schema import VISION_STAGES, Recipe
from tokenloom.configs.training import REPLAY, SftBlock, StageBlock, SupervisedBlock, VlmSftBlock
from tokenloom.errors import TokenloomError, error_context
from tokenloom.storage.examples import Prepared, read_prepared
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.storage.runs import TrainFolder, train_folder
from tokenloom.tasks.data.decontaminate import decontamination_index
from tokenloom.tasks.data.factory import DatasetFactory
from tokenloom.tasks.data.mixing import weighted
from tokenloom.tasks.train.config import (
    ComputeConfig,
    Intervals,
    OptimizerConfig,
    Schedule,
    TrainJob,
    TrainSetup,
    Vision,
)
from tokenloom.tasks.train.data import DataLoader, MixtureLoader, PackedLoader
from tokenloom.tasks.train.packing import ExampleConfig, ExampleSet, SetExamples, pack_examples
from tokenloom.tasks.train.replay import ReplayExamples, held_out_of_mixtures
from tokenloom.tasks.train.start import StageModel, check_same_tokenizer, encoder_of, row_limits
from tokenloom.tasks.train.tokenizer_files import token_bytes, tokenizer_files

T = TypeVar("T", bound=Any)

_ABSENT_SECONDS = 15 * 60
_PACKING_SECONDS = 4 * 3600


def settings_of(kind: type[T], block: StageBlock, **given: Any) -> T:
    """Builds a dataclass from the block's keys of the same names, unless a field is `given` or has no such key."""
    names = [field.name for field in fields(kind) if hasattr(block, field.name)]
    return kind(**{name: getattr(block, name) for name in names} | given)


def train_setup(model: StageModel) -> TrainSetup:
    recipe, stage, prompter, model_config = model.recipe, model.stage, model.prompter, model.config
    block: StageBlock = model.block
    vocabulary, vision = prompter.vocabulary, None
    files = {"config.json": model_config.to_config(prompter.first_id, prompter.eos_id)}
    if stage in VISION_STAGES:
        trains_decoder, trains_encoder = isinstance(block, VlmSftBlock), getattr(block, "train_encoder", False)
        vision = Vision(model.vision, encoder_of(recipe, stage), trains_decoder, trains_encoder)
        files = model.vision.files(model_config, prompter.first_id, prompter.eos_id, vocabulary.names["image"])
    return TrainSetup(
        folder=train_folder(recipe, stage),
        start=model.start,
        model_config=model_config,
        seed=recipe.seed,
        files=files | tokenizer_files(prompter, images=vision is not None),
        optimizer=settings_of(OptimizerConfig, block),
        compute=settings_of(ComputeConfig, block),
        fim_spellings=model.fim_spellings,
        vision=vision,
        edition=block.edition,
    )


def pretrain_job(recipe: Recipe) -> TrainJob:
    check_same_tokenizer(recipe)
    mixture, model = mixture_folder(recipe), StageModel(recipe, "pretrain")
    manifest, block = mixture.finished_manifest(), model.block
    steps, bos = block.steps(manifest.rows, manifest.seq_len), model.prompter.first_id if model.prompter.bos else None
    first_row = model.earlier_rows % manifest.rows
    return _job(model, MixtureLoader(mixture, manifest, block.batch_rows, steps, block.read_ahead, bos, first_row))


def stage_examples(model: StageModel) -> dict[str, ExampleSet]:
    """Returns each set's examples for a stage that packs them. Any replay comes last, since the others size it."""
    recipe, stage, prompter = model.recipe, model.stage, model.prompter
    block: SftBlock = getattr(recipe, stage)
    least, most = row_limits(recipe, stage, model.config.context)
    config = ExampleConfig(prompter.formatter, most, block)
    if stage in VISION_STAGES:
        config = replace(config, image_size=model.vision.side, image_tokens=model.vision.tokens)
    readers, index = DatasetFactory.readers(block), decontamination_index(recipe, stage)
    sets = {name: SetExamples(reader.open(config.image_size), config, index) for name, reader in readers.items()}
    if not block.replay:
        return dict(sets)

    def conversation_tokens() -> float:
        tallies = weighted({name: each.tally() for name, each in sets.items()}, block.dataset).values()
        return sum(each.tokens * each.in_epoch / (each.training + each.held_out) for each in tallies if each.training)

    in_rows, reserved = replace(config, seq_len=least), held_out_of_mixtures(recipe, stage)
    replay = ReplayExamples(block.replay, conversation_tokens, in_rows, prompter.first_id, recipe.seed, index, reserved)
    return {**sets, REPLAY: replay}


def pack_conversations(recipe: Recipe, stage: str = "sft") -> Prepared:
    with error_context(stage):
        folder, model = train_folder(recipe, stage), StageModel(recipe, stage)
        least, _ = row_limits(recipe, stage, model.config.context)
        return pack_examples(folder, stage_examples(model), getattr(recipe, stage).dataset, least, recipe.seed)


def check_conversations_fit(recipe: Recipe) -> None:
    """Raises now what SFT would raise when it packs, if too many conversations are longer than the model's context."""
    if (sft := recipe.sft) and sft.edition > 1 and not (sft.overlong or sft.start or sft.dataset.is_sampled):
        with error_context("sft"):
            for examples in stage_examples(StageModel(recipe, "sft")).values():
                if isinstance(examples, SetExamples):
                    deque(examples, maxlen=0)  # a set counts its records as they are read
                    examples.checked_row_length()


def wait_for_rows(folder: TrainFolder) -> None:
    """Waits, on another node, until node 0 has packed the conversations."""
    began = last_seen = time.monotonic()
    while not read_prepared(folder):
        failure, now = folder.failure(), time.monotonic()
        if folder.binding() and not failure:
            last_seen = now
        if now > min(last_seen + _ABSENT_SECONDS, began + _PACKING_SECONDS):
            cause = f"It failed: {failure.message}" if failure else "Start the command there too, with the same store."
            raise TokenloomError(f"The node with node_rank 0 has not packed the rows of {folder.location}. {cause}")
        time.sleep(1)


def sft_job(recipe: Recipe, stage: str = "sft") -> TrainJob:
    block, folder, model = getattr(recipe, stage), train_folder(recipe, stage), StageModel(recipe, stage)
    prepared, end_of_text = read_prepared(folder), model.prompter.vocabulary.special_tokens.end_of_text
    assert prepared, "the rows are packed before training starts"
    loader = PackedLoader(folder, prepared, end_of_text, block.batch_rows, block.epochs, recipe.seed, block.max_steps)
    return _job(model, loader)


def _job(model: StageModel, loader: DataLoader) -> TrainJob:
    block: SupervisedBlock = model.block
    schedule, intervals = settings_of(Schedule, block), settings_of(Intervals, block)
    sizes = token_bytes(model.prompter.vocabulary)
    return TrainJob(train_setup(model), loader, schedule, intervals, sizes, block.peak_tflops)
