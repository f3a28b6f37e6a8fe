"""What the stages that run a model share: datasets of records, and for those that train, a starting model.

`supervised.py`, `rl.py` and `sample.py` have the subclasses.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from itertools import islice
from typing import Any

from tokenloom.configs.blocks import DatasetBlock
from tokenloom.configs.schema import Recipe
from tokenloom.errors import DataError, RecipeError, error_context
from tokenloom.storage.records import create_record
from tokenloom.storage.runs import Checkpoint, TrainFolder, train_folder
from tokenloom.storage.samples import sample_folder
from tokenloom.storage.stages import Binding
from tokenloom.tasks.common.text import counted
from tokenloom.tasks.data.dataset import Dataset
from tokenloom.tasks.data.factory import DatasetFactory
from tokenloom.tasks.data.mixing import check_holdout, epoch_sizes, greetings_of, is_held_out
from tokenloom.tasks.model.sources import Pretrained, read_model_config
from tokenloom.tasks.stages.base import Stage, StageInput
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.train.start import DESCRIPTION, StageModel, start_of


class DatasetStage(Stage):
    """A stage in which a model works on the records of a `dataset`."""

    needs_gpu = True

    @property
    def block(self) -> Any:
        return getattr(self.recipe, self.name)

    @property
    def is_sampled(self) -> bool:
        """Whether it takes the result of `sample`."""
        return self.name in ("sft", "rl") and self.block.dataset.is_sampled

    def data_inputs(self) -> Iterator[StageInput]:
        """Yields what the stage trains on."""
        if self.is_sampled:
            yield StageInput.of_stage(
                f"{self.name}.sample", self.recipe.sample_folder, sample_folder(self.recipe).sampled
            )
        for name, dataset in self.block.dataset.sets.items():
            if not (dataset.origin and self.name == "sft"):
                digest = partial(_data_digest, self.block.mode, dataset)
                yield StageInput(self._dataset_key(name), dataset.location, digest)

    def file_warnings(self) -> list[str]:
        readers = DatasetFactory.readers(self.block) if hasattr(self.block, "dataset") else {}
        return [f"{self._dataset_key(name)}: {each}" for name, reader in readers.items() for each in reader.left_out()]

    def model_input(self, key: str, location: str, model: Pretrained) -> StageInput:
        """Returns a loaded model as an input. A finished stage no longer needs it to be there."""

        def digest() -> str:
            with error_context(key):
                return model.digest()

        return StageInput(key, location, digest, is_frozen=self.folder.store.exists(self.folder.marker))

    def _dataset_key(self, name: str) -> str:
        return f"{self.name}.dataset.mix.{name}" if name else f"{self.name}.dataset"

    def datasets(self, image_size: int | None = None) -> dict[str, Dataset[Any]]:
        return {name: reader.open(image_size) for name, reader in DatasetFactory.readers(self.block).items()}

    def checked_examples(self, dataset: Dataset[Any]) -> Iterator[Any]:
        return iter(dataset)

    def check_records(self, image_size: int | None = None, most: int | None = None) -> None:
        """Reads up to `most` records of each set, so that a bad one is named now and not after pretraining."""
        block, drawn = self.block, {}
        skipped: list[str] = []
        with error_context(self.name):
            for name, dataset in self.datasets(image_size).items():
                greetings, examples = greetings_of(dataset), islice(self.checked_examples(dataset), most)
                drawn[name] = Counter(is_held_out(each, block.holdout, block.edition, greetings) for each in examples)
                skipped += dataset.first_skipped.values()
            records = sum(each.total() for each in drawn.values())
            training = {name: each[False] for name, each in drawn.items()}
            if most and records >= most:
                return
            if skipped and not records:
                raise DataError(f"every record is bad, and was skipped. The first is {skipped[0]}")
            if not any(training.values()):
                raise DataError(
                    f"its files hold {counted(records, 'records')}, and none is left to train on. "
                    f"Add records{f', or lower {self.name}.holdout' if records else ''}."
                )
            for each in drawn.values():
                check_holdout(each[True], each[False], block)
            epoch_sizes(training, block.dataset)


class TrainingStage(DatasetStage):
    """A stage that ends in a model."""

    @property
    def folder(self) -> TrainFolder:
        return train_folder(self.recipe, self.name)

    @property
    def model(self) -> StageModel:
        return StageModel(self.recipe, self.name)

    def completed(self) -> Recipe:
        return self.recipe.filled(**{self.name: self.model.block})

    def binding(self) -> Binding:
        model = self.model
        return replace(
            super().binding(),
            model=asdict(model.config),
            earlier_rows=model.earlier_rows,
            fim_spellings=model.fim_spellings,
        )

    def bind(self) -> None:
        is_new = not self.folder.binding()
        super().bind()
        if is_new and isinstance(start := start_of(self.recipe, self.name), Pretrained):
            create_record(self.folder.store, self.folder.key(DESCRIPTION), start.describe())

    @property
    def previous(self) -> str | None:
        """The stage of this recipe whose model this one starts from."""
        start = self.recipe.start_of(self.name)
        return start[1] if start and start[0] == self.recipe.name else None

    def is_done(self) -> bool:
        return self.folder.model() is not None

    def progress(self) -> str:
        return counted(self.folder.steps_stored(), "steps")

    def dependencies(self) -> list[str]:
        return [*filter(None, [self.previous]), *["sample"] * self.is_sampled]

    def inputs(self) -> Iterator[StageInput]:
        start = start_of(self.recipe, self.name)
        if isinstance(start, Pretrained):
            yield self.model_input("model.load", "@".join(filter(None, (start.location, start.revision))), start)
        elif start:
            yield StageInput.of_stage(f"{self.name}.from", start.folder, start.model)
        yield from self.data_inputs()

    def remedy_for_changes(self) -> str:
        start = self.recipe.start_of(self.name)
        keys = [f"`{self.name}.from: {'/'.join(start)}`"] if start else []
        return f"give the recipe another `name`, with {', '.join([*keys, *self.keys_that_keep_earlier_work()])}"

    def keys_that_keep_earlier_work(self) -> list[str]:
        """Returns the settings without which earlier stages would be made again under another name."""
        keys = [f"`{each}: null`" for each in self.recipe.stages[: self.recipe.stages.index(self.name)]]
        if self.is_sampled:
            model, owner = self.recipe.sampled_model, stage_of(self.recipe, "sample").owner
            model = f"{self.recipe.name}/{model}" if model == "pretrain" else model
            keys[keys.index("`sample: null`")] = f"`sample.name: {owner}`, `sample.model: {model}`"
        return keys

    def preflight(self, pending: Sequence[str]) -> None:
        if self.previous not in pending:
            self.check_start()
        if self.is_sampled and "sample" not in pending:
            sample_folder(self.recipe).finished()
        self.check_data(pending)
        if self.block.wandb and not find_spec("wandb"):
            raise RecipeError(f"{self.name}.wandb needs Weights & Biases. Install tokenloom[wandb], or remove the key.")

    def check_start(self) -> None:
        """Raises unless the model to start from is there and can be used."""
        start = start_of(self.recipe, self.name)
        if isinstance(start, Pretrained):
            with error_context("model.load"):
                read_model_config(start)
                start.digest()
                self.check_prompter()
        elif start and not isinstance(start, Checkpoint) and not start.model():
            raise RecipeError(
                f"{self.name} starts from {start.folder.removeprefix('runs/')}, but {start.location} has no finished "
                f"model. Run that stage first, or correct `{self.name}.from`."
            )

    def check_prompter(self) -> None:
        """Raises if a loaded model's tokenizer and chat template cannot write this stage's prompts."""
        self.model.prompter.encode("")

    @abstractmethod
    def check_data(self, pending: Sequence[str]) -> None:
        """Raises if the stage's data cannot be trained on."""


def _data_digest(mode: str, dataset: DatasetBlock) -> str:
    return DatasetFactory.reader({"mode": mode, "dataset": dataset}).digest()
