"""Pretraining, SFT and the vision stages. Their work is in `tasks/train/`, and their flows in `flows/training.py`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tokenloom.errors import MATERIALIZE, RecipeError, error_context, restart
from tokenloom.storage.examples import read_prepared
from tokenloom.storage.runs import Checkpoint
from tokenloom.tasks.data.conversations import Conversation
from tokenloom.tasks.data.dataset import BadRecord, Dataset
from tokenloom.tasks.data.decontaminate import decontamination_index
from tokenloom.tasks.stages.base import StageInput
from tokenloom.tasks.stages.mixture import MixtureStage
from tokenloom.tasks.stages.training import TrainingStage
from tokenloom.tasks.train.packing import format_whole
from tokenloom.tasks.train.replay import replay_reader
from tokenloom.tasks.train.start import check_same_tokenizer, encoder_of, require_vision, row_length, start_of

RECORDS_CHECKED_EARLY = 5000
"""How many records are checked early if no work comes before the stage, whose packing soon reads them all."""


class PretrainStage(TrainingStage):
    """Trains on the mixture's rows: from fresh weights, from a loaded model, or as a branch of another run."""

    @property
    def mixture(self) -> MixtureStage:
        return MixtureStage(self.recipe)

    def dependencies(self) -> list[str]:
        return [self.mixture.name]

    def data_inputs(self) -> Iterator[StageInput]:
        folder = self.mixture.folder
        yield StageInput.of_stage("mixture", folder.folder, folder.manifest)

    def keys_that_keep_earlier_work(self) -> list[str]:
        return [f"`mixture.name: {self.mixture.owner}`"]

    def preflight(self, pending: Sequence[str]) -> None:
        if self.mixture.name not in pending and not self.mixture.is_done():
            raise RecipeError("pretrain needs the mixture, which is not finished. First", MATERIALIZE)
        super().preflight(pending)

    def check_start(self) -> None:
        super().check_start()
        start = start_of(self.recipe, self.name)
        if not isinstance(start, Checkpoint):
            return
        if not (start.model() or (not self.is_restarting and self.folder.newest_step())):
            steps = ", ".join(map(str, start.parent.checkpoint_steps())) or "none"
            raise RecipeError(
                f"pretrain.from_step is {start.step}, but the checkpoints of {start.parent.location} are: {steps}. "
                "Name one of those. A run keeps more of them with `keep_every`."
            )
        binding = start.parent.binding()
        theirs = binding and binding.settings.get(f"{start.parent.stage}.optimizer")
        if theirs and theirs != (self.block.optimizer or theirs):
            raise RecipeError(
                f"{start.location} holds the state of {theirs}. Set pretrain.optimizer to that, to branch."
            )

    def check_prompter(self) -> None:
        assert self.model.prompter  # it must be readable, though pretraining writes no prompts

    def check_data(self, pending: Sequence[str]) -> None:
        check_same_tokenizer(self.recipe)
        mixture, has_started = self.mixture, self.folder.binding() and not self.is_restarting
        earlier = {} if has_started or mixture.block.edition == 1 else self.model.rows_read
        unknown = [name for name in earlier if name not in mixture.block.ancestors]
        if unknown and mixture.owner not in earlier:
            raise RecipeError(
                f"The model of pretrain.from was trained on the mixture {unknown[0]}, and {mixture.owner} was built "
                "without knowing that, so it may repeat that data or train on its held-out set. Give `mixture.name` "
                "another name, or",
                restart("mixture"),
            )


class SftStage(TrainingStage):
    """Packs conversations into rows, and trains on their answers."""

    def data_inputs(self) -> Iterator[StageInput]:
        yield from super().data_inputs()
        if replay := self.block.replay:
            yield StageInput(
                f"{self.name}.replay.dataset", replay.dataset.location, lambda: replay_reader(replay).digest()
            )

    def file_warnings(self) -> list[str]:
        left_out = replay_reader(self.block.replay).left_out() if self.block.replay else ()
        return [*super().file_warnings(), *(f"{self.name}.replay.dataset: {each}" for each in left_out)]

    def check_data(self, pending: Sequence[str]) -> None:
        if self.is_sampled and "sample" in pending:  # only its other sets are there yet
            if others := {name: each for name, each in self.block.dataset.sets.items() if not each.origin}:
                block = self.block.filled(dataset=self.block.dataset.filled(mix=others))
                replace(self, recipe=self.recipe.filled(sft=block)).check_data(pending)
            return
        image_size = self.check_images()
        if self.is_restarting or not read_prepared(self.folder):
            packs_at_once = self.name == pending[0] and not self.is_restarting
            self.check_records(image_size, RECORDS_CHECKED_EARLY if packs_at_once else None)
            decontamination_index(self.recipe, self.name)  # reads the evaluation's sets, and so refuses bad ones
            if self.block.replay:
                with error_context(f"{self.name}.replay"):
                    next(iter(replay_reader(self.block.replay).open()), None)

    def checked_examples(self, dataset: Dataset[Conversation]) -> Iterator[Conversation]:
        """Also puts each through a loaded model's template, which may refuse it or leave some of it out."""
        prompter = self.model.known_prompter
        for unit, position, conversation in dataset.placed():
            try:
                if prompter and prompter.template:
                    format_whole(prompter.formatter, conversation, self.block)
                yield conversation
            except BadRecord as error:
                dataset.reject(unit, position, error)

    def check_images(self) -> int | None:
        """Raises if images do not suit the stage's model, and returns their side, or None if it has none."""
        return None


class VisionStage(SftStage):
    """SFT on conversations with images. The first such stage adds the vision encoder."""

    def data_inputs(self) -> Iterator[StageInput]:
        yield from super().data_inputs()
        if encoder := encoder_of(self.recipe, self.name):
            yield self.model_input(f"{self.name}.encoder", encoder.location, encoder)

    def check_images(self) -> int:
        require_vision()
        if encoder := encoder_of(self.recipe, self.name):
            with error_context(f"{self.name}.encoder"):
                encoder.check(encoder.read_model("config.json")["config.json"])
                encoder.digest()
        model = self.model
        vision, row = model.vision, row_length(self.recipe, self.name, model.config.context)
        if vision.tokens >= row:
            raise RecipeError(
                f"An image takes {vision.tokens:,} tokens, which leaves no room in the rows of {self.name}, of "
                f"{row:,}. Raise {self.name}.seq_len, start from a model with a longer context, or use DINOv2 with a "
                "smaller `image_size`."
            )
        return vision.side
