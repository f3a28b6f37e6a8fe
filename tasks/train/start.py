"""A stage's model: where it starts, and the config and prompter that follow from that and from the recipe.

It starts from an earlier stage's model, one of its checkpoints, `model.load`, or fresh weights. `StageModel` is the one
description of it, which the early checks, `plan`, `preview` and the workers all read.
"""

import math
from collections.abc import Callable
from dataclasses import astuple, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from tokenloom.configs.quotas import row_count
from tokenloom.configs.schema import VISION_STAGES, Recipe
from tokenloom.configs.training import DEFAULT_ENCODER
from tokenloom.errors import RecipeError, error_context
from tokenloom.storage.examples import read_prepared
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.storage.records import read_record
from tokenloom.storage.runs import Checkpoint, TrainFolder, train_folder
from tokenloom.storage.stages import Binding
from tokenloom.storage.store import Store
from tokenloom.tasks.data.chat import Prompter
from tokenloom.tasks.data.tokenizer import Vocabulary
from tokenloom.tasks.mixture.tokenizer import load_tokenizer
from tokenloom.tasks.model.config import ModelConfig, VisionConfig, round_up
from tokenloom.tasks.model.description import Description
from tokenloom.tasks.model.sources import Pretrained, PretrainedEncoder, read_model_config, read_vision_config
from tokenloom.tasks.train import defaults
from tokenloom.tasks.train.lineage import Ancestor, lineage, mixtures_of
from tokenloom.tasks.train.tokenizer_files import spell_added_fim_tokens, start_prompter

_ROW_TOKENS = 4096  # unless a conversation needs more, since a model's context may be thirty times as long
_CHOSEN = ("optimizer", "learning_rate", "embedding_scale", "batch_rows")
DESCRIPTION = "loaded.json"
"""In the folder of a stage that starts from `model.load`: that model's `Description`."""

Start = TrainFolder | Checkpoint | Pretrained


def start_of(recipe: Recipe, stage: str) -> Start | None:
    if before := recipe.start_of(stage):
        folder = TrainFolder.at(Store(recipe.store), *before)
        step = recipe.pretrain.from_step if recipe.pretrain and stage == "pretrain" else None
        return Checkpoint(folder, step) if step else folder
    load = recipe.model.load
    return Pretrained(load, recipe.model.revision, getattr(recipe, stage).edition) if load else None


def finished_stage(recipe: Recipe, stage: str | None, for_images: bool = False) -> str:
    """Returns the named stage if it has a model, or else the last one that has, of the vision branch or the other."""
    with Store(recipe.store).explain_errors("read"):
        finished = [each for each in recipe.model_stages if train_folder(recipe, each).model()]
    if not finished or (stage and stage not in finished):
        raise RecipeError(
            f"{recipe.name} has no finished {f'{stage} ' if stage else ''}model in {recipe.store}. "
            + (f"Give --stage one of {', '.join(finished)}." if finished else "Run the recipe first.")
        )
    return stage or next((each for each in finished[::-1] if (each in VISION_STAGES) == for_images), finished[-1])


class SavedModel:
    """A model whose folder exists."""

    def __init__(self, source: Start, description: Description | None = None) -> None:
        self._source, self._description = source, description

    @cached_property
    def config(self) -> ModelConfig:
        return read_model_config(self._source)

    @cached_property
    def known_prompter(self) -> Prompter:
        return start_prompter(self._source, self._description)

    @cached_property
    def vision(self) -> VisionConfig:
        return read_vision_config(self._source)


class StageModel:
    """The model that a stage trains, whether or not the stages before it have run. Each part is read on first use.

    `vocabulary` gives the mixture's, by default only once it is stored. `open_model` reads a model that exists.
    """

    def __init__(
        self,
        recipe: Recipe,
        stage: str,
        vocabulary: Callable[[Recipe], Vocabulary | None] | None = None,
        open_model: Callable[[Start], SavedModel] = SavedModel,
    ) -> None:
        self.recipe, self.stage, self.start = recipe, stage, start_of(recipe, stage)
        self._vocabulary, self._open = vocabulary or stored_vocabulary, open_model

    @cached_property
    def _before(self) -> "StageModel | SavedModel | None":
        recipe, start = self.recipe, self.start
        if isinstance(start, TrainFolder) and start.run == recipe.name and start.stage in recipe.stages:
            if start.stage in recipe.restarting or not start.model():
                return StageModel(recipe, start.stage, self._vocabulary, self._open)
        elif isinstance(start, Checkpoint) and self._binding and not start.model():
            own = train_folder(recipe, self.stage)  # a branch that has a checkpoint needs its trunk's no more
            start = Checkpoint(own, step) if (step := own.newest_step()) else start
        elif isinstance(start, Pretrained) and self._binding:
            own = train_folder(recipe, self.stage)
            if stored := read_record(own.store, own.key(DESCRIPTION), Description):
                return SavedModel(start, stored)
        return self._open(start) if start else None

    @cached_property
    def _binding(self) -> Binding | None:
        return None if self.stage in self.recipe.restarting else train_folder(self.recipe, self.stage).binding()

    @cached_property
    def known_prompter(self) -> Prompter | None:
        """How the stage formats its examples. It is None until the mixture of a new model has its tokenizer."""
        before = self._before.known_prompter if self._before else None
        if self.stage != "pretrain":
            keeps_template = getattr(self.recipe, self.stage).chat_template == "own"
            template = before.template if before and keeps_template else None
            return replace(before, chat=before.chat or self.stage != "rl", template=template) if before else None
        if before and before.vocabulary.prepends and getattr(self.recipe, self.stage).edition == 1:
            return replace(before, chat=False)  # the mixture's tokenizer lacks that
        vocabulary = self._vocabulary(self.recipe)
        if before:
            return replace(before, vocabulary=vocabulary or before.vocabulary, chat=False)
        return Prompter(vocabulary, False) if vocabulary else None

    @property
    def prompter(self) -> Prompter:
        assert self.known_prompter, "the mixture has its tokenizer before anything is encoded"
        return self.known_prompter

    @cached_property
    def config(self) -> ModelConfig:
        """The stored config, or else the start's or the recipe's, grown to the tokenizer and to the mixture's rows."""
        if self._binding and self._binding.model:
            return ModelConfig(**self._binding.model)
        mixture = self.recipe.mixture if self.stage == "pretrain" else None
        size = self.known_prompter.vocabulary.size if self.known_prompter else 0
        seq_len = mixture.seq_len if mixture else 0
        if self._before:
            config = self._before.config
            return replace(config, vocab_size=max(size, config.vocab_size), context=max(seq_len, config.context))
        model, trained = self.recipe.model, mixture and mixture.tokenizer.train
        sizes = model.model_dump(exclude={"load", "revision"})
        sizes["family"] = "qwen3" if sizes.pop("qk_norm") else "llama"
        sizes["kv_heads"] = model.kv_heads or model.heads
        sizes["ffn_width"] = model.ffn_width or round_up(math.ceil(model.width * 8 / 3), 64)
        size = size or (trained.vocab_size if trained else 0)
        return ModelConfig(size, seq_len, head_width=model.width // model.heads, **sizes)

    @cached_property
    def fim_spellings(self) -> dict[int, tuple[int, ...]]:
        """The ids from which each FIM token starts that a loaded model lacks. A started stage keeps its own."""
        if self._binding:
            return self._binding.fim_spellings
        if not isinstance(self.start, Pretrained):
            return {}
        return spell_added_fim_tokens(self.start.describe(), self.prompter.vocabulary)

    @cached_property
    def block(self) -> Any:
        """The stage's block, with the optimizer, rates and batch that the recipe leaves to `defaults.py`."""
        block = getattr(self.recipe, self.stage)
        if unset := [key for key in _CHOSEN if getattr(block, key, "absent") is None]:
            block = block.filled(**{key: value for key, value in self._defaults().items() if key in unset})
        return block

    def _defaults(self) -> dict[str, Any]:
        if isinstance(self.start, Checkpoint) and (trunk := self.start.parent.binding()):  # its optimizer state goes on
            return _chosen_in(trunk, self.start.parent.stage)
        own = train_folder(self.recipe, self.stage)  # once it has a model, the one that it started from may be gone
        first, found = self._first_pretraining, {}
        width = (SavedModel(own) if self._binding and own.model() else self).config.width
        if self.stage == "pretrain":
            assert self.recipe.mixture
            found["batch_rows"] = pretraining_batch(self.recipe)
            if not self.start:
                batch_tokens = found["batch_rows"] * self.recipe.mixture.seq_len
                rate = defaults.pretraining_rate(width, _pretraining_tokens(self.recipe), batch_tokens)
                scale = 1.0 if self.config.tie_embeddings else defaults.EMBEDDING_SCALE
                return found | {"optimizer": "muon", "learning_rate": rate, "embedding_scale": scale}
        return found | {
            "optimizer": first["optimizer"] if first and self.stage == "pretrain" else "adamw",
            "learning_rate": defaults.tuning_rate(width, is_loaded=not first, is_rl=self.stage == "rl"),
            "embedding_scale": first["embedding_scale"] if first else 1.0,
        }

    @cached_property
    def _first_pretraining(self) -> dict[str, Any] | None:
        """How the starting model was first trained, unless that was elsewhere, or the store no longer says."""
        if isinstance(before := self._before, StageModel):
            return before._first_pretraining if before.start else vars(before.block)
        first = self.ancestors[0].binding if self.ancestors else None
        return _chosen_in(first, "pretrain") if first and "model.width" in first.settings else None

    @cached_property
    def vision(self) -> VisionConfig:
        """The encoder's config, of a vision stage."""
        if not (encoder := encoder_of(self.recipe, self.stage)):
            assert self._before
            return self._before.vision
        image_id = self.known_prompter.vocabulary.special_tokens.image if self.known_prompter else 0
        with error_context(f"{self.stage}.encoder"):
            return encoder.vision_config(image_id, getattr(self.recipe, self.stage).image_size)

    @cached_property
    def ancestors(self) -> list[Ancestor]:
        """The stages in the store that led to the starting model."""
        if not (isinstance(start := self.start, TrainFolder | Checkpoint) and (model := start.model())):
            return []
        return lineage(start if isinstance(start, TrainFolder) else start.parent, model)

    @cached_property
    def rows_read(self) -> dict[str, tuple[int, int]]:
        """For each stored mixture that led to the starting model: the rows that were read, and those that it has."""
        found = {}
        for each in self.ancestors:
            for name, (manifest, _) in mixtures_of([each]).items():
                read = min(manifest.rows, each.state.step * each.binding.settings["pretrain.batch_rows"])
                found[name] = each.binding.earlier_rows + read, manifest.rows
        return found

    @cached_property
    def earlier_rows(self) -> int:
        """How many rows of this very mixture were read before. Pretraining starts with the next."""
        if self._binding:
            return self._binding.earlier_rows
        return self.rows_read.get(self.recipe.mixture_name, (0, 0))[0] if self.stage == "pretrain" else 0


def _chosen_in(binding: Binding, stage: str) -> dict[str, Any]:
    return {key: binding.settings.get(f"{stage}.{key}", 1.0) for key in _CHOSEN}  # edition 1 has no embedding_scale


def mixture_rows(recipe: Recipe) -> int | None:
    """Returns how many rows the mixture has, or None while that is unknown."""
    assert recipe.mixture
    if phases := recipe.mixture.phase_quotas:
        return row_count(phases, recipe.mixture.seq_len)
    plan = None if "mixture" in recipe.restarting else mixture_folder(recipe).plan()
    return plan.rows if plan else None


def pretraining_batch(recipe: Recipe) -> int:
    """Returns the rows of a step."""
    assert recipe.mixture and recipe.pretrain
    return recipe.pretrain.batch_rows or defaults.batch_rows(_pretraining_tokens(recipe), recipe.mixture.seq_len)


def _pretraining_tokens(recipe: Recipe) -> int:
    """Before a mixture of `all` is planned, only the estimates ask, and get a large run's."""
    assert recipe.mixture and recipe.pretrain
    tokens = rows * recipe.mixture.seq_len if (rows := mixture_rows(recipe)) else 30 * 10**9
    return min(tokens, recipe.pretrain.stop_after_tokens or tokens)


def stored_vocabulary(recipe: Recipe) -> Vocabulary | None:
    folder = mixture_folder(recipe)
    if "mixture" in recipe.restarting or not folder.store.exists(folder.tokenizer_key):
        return None
    manifest = folder.manifest()
    return Vocabulary(folder.store.read_checked(folder.tokenizer_key, manifest.tokenizer if manifest else None))


def encoder_of(recipe: Recipe, stage: str) -> PretrainedEncoder | None:
    """Returns the vision encoder that the stage adds to its starting model, if any."""
    block = getattr(recipe, stage)
    if not recipe.adds_encoder(stage):
        return None
    return PretrainedEncoder(block.encoder or DEFAULT_ENCODER, edition=block.edition)


def row_length(recipe: Recipe, stage: str, context: int, anew: bool = False) -> int:
    """Returns the tokens in a row, for a stage that packs conversations. Unless `anew`, stored rows keep theirs."""
    if not (wanted := getattr(recipe, stage).seq_len):
        prepared = None if anew or stage in recipe.restarting else read_prepared(train_folder(recipe, stage))
        wanted = prepared.seq_len if prepared else _ROW_TOKENS
    return min(context, wanted)


def row_limits(recipe: Recipe, stage: str, context: int) -> tuple[int, int]:
    """Returns the least and the most tokens in a row. Between them, the longest conversation decides."""
    block = getattr(recipe, stage)
    grows = block.edition > 1 and not block.seq_len
    least = row_length(recipe, stage, context, anew=grows)
    return least, context if grows else least


def check_same_tokenizer(recipe: Recipe) -> None:
    """Refuses to pretrain from another model on a mixture that is not in that model's tokens.

    Until the mixture's tokenizer is stored, this goes by the recipe. One that is still to be trained has at most
    `vocab_size` entries, and the special tokens first. A mixture with ancestors inherits theirs.
    """
    assert recipe.mixture
    model, stored = StageModel(recipe, "pretrain", lambda _: None), stored_vocabulary(recipe)
    if not (start := model.start) or (recipe.mixture.ancestors and not stored):
        return
    theirs, wanted = model.prompter.vocabulary, recipe.mixture.tokenizer
    if isinstance(start, Pretrained) and recipe.mixture.edition == 1:
        theirs = start_prompter(replace(start, edition=1)).vocabulary
    if stored:
        same = theirs.entries == stored.entries
    elif wanted.train:
        special_tokens = astuple(theirs.special_tokens)
        same = theirs.size <= wanted.train.vocab_size and max(special_tokens) < len(special_tokens)
    else:
        same = theirs.entries == Vocabulary(load_tokenizer(str(wanted.load), recipe.mixture.edition)).entries
    if not same:
        key = "model.load" if isinstance(start, Pretrained) else "pretrain.from"
        raise RecipeError(
            f"{key} names a model whose tokenizer is not that of the mixture {recipe.mixture_name}. Build a mixture "
            f"with mixture.tokenizer.load set to {start.location}{'/model' if isinstance(start, TrainFolder) else ''}."
        )


def require_vision() -> None:
    if not find_spec("PIL"):
        raise RecipeError("Images need Pillow. Install Tokenloom with its extra `vision`.")
