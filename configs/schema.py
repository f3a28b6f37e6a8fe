"""The recipe: its stages, how they connect, and the defaults that follow from its other keys."""

import glob
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from tokenloom.configs.blocks import MODEL_NAME, MODEL_STAGES, Block, DatasetBlock, Location, Resolved, RunName, Whole
from tokenloom.configs.evaluate import LOADED, EvaluateBlock, SampleBlock
from tokenloom.configs.mixture import MixtureBlock
from tokenloom.configs.rl import RlBlock, ScreenedBlock
from tokenloom.configs.training import ModelBlock, PretrainBlock, SftBlock, VisionBlock, VlmBlock, VlmSftBlock

B = TypeVar("B", bound=Block)

VISION_STAGES = ("vlm", "vlm_sft")
KEPT = "conversations.parquet"
"""In the folder of `sample`: the answers that it keeps."""


# Each field that defaults to None is a stage, and the stages run in the order of these fields.
class Recipe(Block):
    restarting: Annotated[SkipJsonSchema[tuple[str, ...]], Resolved, Field(exclude=True)] = ()
    """The stages that are about to be set aside, so that what the store has of them does not count."""
    name: RunName
    """The run is stored under this name. With {date} or {time} in it, each scheduled run is a new one."""
    store: Location = "tokenloom-store"
    """All that the run makes is stored in this folder, or under s3://bucket/prefix."""
    seed: Whole = 0
    """This seeds the weights, the order of SFT and RL, and sampling. The mixture has its own seed."""
    mixture: MixtureBlock | None = None
    """Tokenize and interleave the pretraining data, and store it as Parquet shards."""
    model: ModelBlock = ModelBlock()
    """Give the shape of a new model, or a model to load."""
    pretrain: PretrainBlock | None = None
    """Pretrain the model on the mixture."""
    sample: SampleBlock | None = None
    """Draw answers to problems, and keep those that pass."""
    sft: SftBlock | None = None
    """Fine-tune the model on conversations."""
    rl: RlBlock | None = None
    """Train the model by RL on problems whose answers can be graded."""
    vlm: VlmBlock | None = None
    """Align a vision encoder's projector on captions."""
    vlm_sft: VlmSftBlock | None = None
    """Fine-tune the model on conversations with images."""
    evaluate: EvaluateBlock | None = None
    """Score the models, and write their cards."""

    @property
    def stages(self) -> tuple[str, ...]:
        """The names of the recipe's stages, in order."""
        stages = [stage for stage in STAGES if getattr(self, stage)]
        if self.evaluate and not self.scored_models:  # an inherited one goes away with the last model to score
            stages.remove("evaluate")
        return tuple(stages)

    @property
    def model_stages(self) -> tuple[str, ...]:
        return tuple(stage for stage in MODEL_STAGES if getattr(self, stage))

    @property
    def scored_models(self) -> tuple[str, ...]:
        """What `evaluate` scores: `loaded`, this run's stages by their names, and others' as RUN/STAGE."""
        if not self.evaluate:
            return ()
        models = self.evaluate.models or [*([LOADED] if self.model.load else []), *self.model_stages]
        return tuple(dict.fromkeys(model.removeprefix(f"{self.name}/") for model in models))

    @property
    def measures_held_out(self) -> bool:
        """Whether `evaluate` reads the mixture's held-out documents."""
        return bool(self.evaluate and self.evaluate.held_out_bytes and self.mixture and self.mixture.holds_out)

    @property
    def mixture_name(self) -> str:
        return (self.mixture and self.mixture.name) or self.name

    @property
    def sample_folder(self) -> str:
        return f"runs/{(self.sample and self.sample.name) or self.name}/sample"

    @property
    def sampled_model(self) -> str:
        """The model that `sample` draws from, named as in `scored_models`, or by a teacher's place."""
        assert self.sample
        first = getattr(self, self.model_stages[0]).start if self.model_stages else None
        model = self.sample.model or ("pretrain" if self.pretrain else first or LOADED)
        return model.removeprefix(f"{self.name}/") if re.fullmatch(MODEL_NAME, model) else model

    def start_of(self, stage: str) -> tuple[str, str] | None:
        """The run and stage whose model `stage` starts from, or None for `model.load` or fresh weights."""
        if start := getattr(self, stage).start:
            run, before = start.split("/")
            return run, before
        earlier = [before for before in self.model_stages[: self.model_stages.index(stage)] if before != "rl"]
        return (self.name, earlier[-1]) if earlier else None

    def adds_encoder(self, stage: str) -> bool:
        """Whether the stage gives a text model its vision encoder."""
        if stage not in VISION_STAGES:
            return False
        start = self.start_of(stage)
        return not start or start[1] not in VISION_STAGES

    def with_derived_defaults(self, stage: str) -> Block:
        """Returns the stage's block with a value for each key that is None until the rest of the recipe decides it."""
        block, sets = getattr(self, stage), self.evaluate.sets if self.evaluate else {}
        if hasattr(block, "kept_out"):
            wanted = bool(sets) if block.decontaminate is None else block.decontaminate
            block = block.filled(decontaminate=wanted, kept_out=sets if wanted else {})
        if isinstance(block, MixtureBlock):
            tokenizer = block.tokenizer.filled(for_loaded_model=bool(self.model.load))
            block = block.with_fim_spans().filled(tokenizer=tokenizer)
        if isinstance(block, ScreenedBlock) and block.check_references is None:
            block = block.filled(check_references=not getattr(self, stage).reward.function)
        if stage in ("sft", "rl") and self.sample and block.dataset.is_sampled:
            block = block.filled(dataset=self._located(block.dataset, stage))
        return block

    def _located(self, dataset: DatasetBlock, stage: str) -> DatasetBlock:
        """Says where `from: sample` is. RL reads that stage's own problems, and its screening keeps the solved ones."""
        assert self.sample
        if not dataset.origin:
            return dataset.filled(
                mix={name: self._located(each, stage) for name, each in (dataset.mix or {}).items()} or None
            )
        if stage == "rl":
            return dataset.filled(**vars(self.sample.dataset) | {"origin": dataset.origin, "weight": dataset.weight})
        return dataset.filled(files=(glob.escape(f"{self.store.rstrip('/')}/{self.sample_folder}/{KEPT}"),))

    @model_validator(mode="before")
    @classmethod
    def _loaded_model_brings_its_tokenizer(cls, given: Any) -> Any:
        match given:
            case {"model": {"load": str() as load}, "mixture": dict() as mixture}:
                if isinstance(own := mixture.get("tokenizer", {}), dict) and own.keys() <= {"fim_order"}:
                    return given | {"mixture": mixture | {"tokenizer": own | {"load": load}}}
        return given

    @field_validator("store")
    @classmethod
    def _folder_or_bucket(cls, store: Any) -> Any:
        if "://" in store and ((url := urlsplit(store)).scheme not in ("s3", "file") or "@" in url.netloc):
            raise ValueError("should be a folder or s3://bucket/prefix, with credentials in the environment")
        return store

    @model_validator(mode="after")
    def _stages_connect(self) -> Self:
        if self.evaluate and not self.stages:
            raise ValueError("gives `evaluate` no model to score. Add `model.load`, `evaluate.models` or a stage")
        if LOADED in self.scored_models and not self.model.load:
            raise ValueError(f"has `{LOADED}` in `evaluate.models`, but no `model.load`. Add that, or remove it")
        if not self.stages:
            raise ValueError(f"has no stage. Add one of {', '.join(STAGES)}")
        if self.pretrain and not self.mixture:
            raise ValueError("has `pretrain` but no `mixture` to train on. Add one")
        for stage in self.model_stages:
            start = self.start_of(stage)
            if start is None and stage != "pretrain" and not self.model.load:
                raise ValueError(
                    f"gives `{stage}` no model to start from. Add `pretrain`, `model.load` or `{stage}.from: RUN/STAGE`"
                )
            if start and start[0] == self.name and STAGES.index(start[1]) >= STAGES.index(stage):
                raise ValueError(f"starts `{stage}` from {'/'.join(start)}, which is not before it. Name another run")
            if start and start[1] in VISION_STAGES:
                _check_vision_start(stage, getattr(self, stage), "/".join(start))
        return self

    @model_validator(mode="after")
    def _sample_connects(self) -> Self:
        takers = [key for key, each in blocks_of(DatasetBlock, self) if each.origin]
        if stray := next((key for key in takers if not key.startswith(("sft.dataset", "rl.dataset"))), None):
            raise ValueError(f"has `from: sample` in {stray}, but only sft.dataset and rl.dataset take it")
        if not self.sample:
            if takers:
                raise ValueError(
                    "has `from: sample`, but no stage `sample`. Add that, with the problems in its `dataset`"
                )
            return self
        if (model := self.sampled_model) == LOADED and not self.model.load:
            raise ValueError("gives `sample` no model to draw from. Add `pretrain`, `model.load` or `sample.model`")
        if model in MODEL_STAGES[1:]:
            raise ValueError(
                f"has `sample` draw from {model}, which is not before it. Name another run's, as RUN/STAGE"
            )
        if self.rl and self.sample.dataset.mix and self.rl.dataset.is_sampled and not self.rl.dataset.origin:
            raise ValueError("has `from: sample` in RL's `mix`, and sample.dataset is a `mix` too. List all sets there")
        return self

    @model_validator(mode="after")
    def _derive_defaults(self) -> Self:
        vars(self).update({stage: self.with_derived_defaults(stage) for stage in self.stages})
        return self


STAGES = tuple(name for name, field in Recipe.model_fields.items() if field.default is None)


def _check_vision_start(stage: str, block: Block, start: str) -> None:
    if not isinstance(block, VisionBlock):
        raise ValueError(f"starts `{stage}`, which trains on text alone, from the vision model {start}. Name another")
    if block.encoder or block.image_size:
        key = "encoder" if block.encoder else "image_size"
        raise ValueError(f"has `{stage}.{key}`, but {start} brings its own. Remove the key, or set it there")


def blocks_of(kind: type[B], value: object, key: str = "") -> Iterator[tuple[str, B]]:
    """Yields every block of a kind within a recipe's stages, in order, with its dotted key."""
    if isinstance(value, kind):
        yield key, value
    if isinstance(value, Recipe):
        value = {stage: getattr(value, stage) for stage in value.stages}
    if isinstance(value, Block | dict):
        for name, member in dict(value).items():
            if name != "kept_out":  # a copy of `evaluate.sets`
                yield from blocks_of(kind, member, f"{key}.{name}".lstrip("."))


def dated(recipe: Recipe, when: datetime) -> Recipe:
    """Fills in `{date}` and `{time}` in the recipe's names, which gives each scheduled run a name of its own."""

    def filled(name: str) -> str:
        return name.replace("{date}", f"{when:%Y-%m-%d}").replace("{time}", f"{when:%H%M}")

    blocks = {key: getattr(recipe, key) for key in ("mixture", "sample")}
    named = {
        key: each.model_copy(update={"name": filled(each.name)}) for key, each in blocks.items() if each and each.name
    }
    return recipe.model_copy(update={"name": filled(recipe.name), **named})
