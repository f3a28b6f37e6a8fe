"""Pretraining, SFT and the vision stages. Their work is in `tasks/train/`, and their flows in `flows/training.py`."""

import itertools
import math
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tokenloom.configs.schema import Recipe
from tokenloom.errors import MATERIALIZE, RecipeError, error_context, restart
from tokenloom.storage.runs import Checkpoint, Tally, TrainState, read_part, read_prepared
from tokenloom.tasks.common.text import columns, counted, printable, size_text
from tokenloom.tasks.data.chat import REMEDY
from tokenloom.tasks.data.conversations import Conversation
from tokenloom.tasks.data.dataset import BadRecord, Dataset
from tokenloom.tasks.data.decontaminate import decontamination_index
from tokenloom.tasks.data.mixing import weighted
from tokenloom.tasks.model.config import ModelConfig
from tokenloom.tasks.model.memory import Machine, MemoryEstimate, TrainingMemory
from tokenloom.tasks.stages.base import Check, Example, Preview, StageInput
from tokenloom.tasks.stages.mixture import MixtureStage
from tokenloom.tasks.stages.sizes import as_planned, is_stored, planned_block, planned_encoder, planned_model
from tokenloom.tasks.stages.training import TrainingStage
from tokenloom.tasks.train.packing import ExampleSet, SetExamples, format_whole
from tokenloom.tasks.train.prepare import stage_examples
from tokenloom.tasks.train.replay import replay_reader
from tokenloom.tasks.train.start import (
    check_same_tokenizer,
    encoder_of,
    mixture_rows,
    require_vision,
    row_length,
    start_of,
)

GLANCE = 5000
"""Records that are checked of a stage with no work before it. Its packing reads the others at once."""

_CHECKPOINT_BYTES_PER_PARAMETER = 12  # fp32 weights and AdamW's two moments. Muon keeps one.


class SupervisedStage(TrainingStage):
    def completed(self) -> Recipe:
        return self.recipe.filled(**{self.name: self.model.block})

    def held_out_rows(self, state: TrainState) -> Iterator[Sequence[str]]:
        for name, loss in state.held_out[-1].values.items():
            yield f"held-out loss, {name}", f"{state.held_out[0].values[name]:.3f}", f"{loss:.3f}"

    def outcome(self, state: TrainState) -> Iterator[str]:
        first, last = state.held_out[0], state.held_out[-1]
        if last.values:
            rows = [("", "before", "after"), *self.held_out_rows(state)]
            # The evaluation measures those on plain text, and a summary has one value for each figure.
            for name, bits in () if self.recipe.measures_held_out else last.bits_per_byte.items():
                rows.append((f"bits per byte, {name}", f"{first.bits_per_byte[name]:.3f}", f"{bits:.3f}"))
            yield columns(rows)
            if sizes := ", ".join(f"{count:,} tokens of {name}" for name, count in last.tokens.items()):
                yield f"  Measured on {sizes}."

    def fits(self, machine: Machine) -> Iterator[tuple[str, MemoryEstimate]]:
        block = planned_block(self.recipe, self.name)
        device, ranks = machine(block.device, block.ranks, block.precision, block.memory_gb)
        config, ranks = planned_model(self.recipe, self.name), ranks * block.nodes
        work = TrainingMemory(
            self.name,
            config,
            self.seq_len(config.context),
            math.ceil(block.batch_rows / ranks),
            block.micro_rows,
            block.activation_checkpointing,
            block.optimizer,
            ranks if block.parallel == "fsdp" else 1,
        )
        is_fast = block.attention == "auto" and device.runs_fast_attention(config)
        yield self.name, self.with_encoder(work).fit(replace(device, has_fast_attention=is_fast))

    @abstractmethod
    def seq_len(self, context: int) -> int:
        """Returns the tokens of a row, for a model with that context."""

    def with_encoder(self, work: TrainingMemory) -> TrainingMemory:
        return work

    def step_flops(self, config: ModelConfig) -> float:
        seq_len = self.seq_len(config.context)
        return planned_block(self.recipe, self.name).batch_rows * seq_len * config.flops_per_token(seq_len)

    def optimizer_plan(self) -> Iterator[str]:
        block = planned_block(self.recipe, self.name)
        rate = f"of {block.learning_rate:g}" if block.learning_rate else "that follows from the model's width"
        scale = f" (embeddings {block.embedding_scale:g} times that)" if (block.embedding_scale or 1) != 1 else ""
        decay = f"linear decay over the last {block.decay:.0%}" if block.schedule == "wsd" else "cosine decay"
        yield f"  {'Muon' if block.optimizer == 'muon' else 'AdamW'}, at a peak learning rate {rate}{scale}"
        yield f"  Warm-up over {block.warmup:.0%} of the steps, {decay}, weight decay {block.weight_decay:g}"


class PretrainStage(SupervisedStage):
    """Trains on the mixture's rows: from fresh weights, from a loaded model, or as a branch of another run."""

    @property
    def mixture(self) -> MixtureStage:
        return MixtureStage(self.recipe)

    def seq_len(self, context: int) -> int:
        return self.mixture.block.seq_len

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
            steps = ", ".join(map(str, start.run.checkpoint_steps())) or "none"
            raise RecipeError(
                f"pretrain.from_step is {start.step}, but the checkpoints of {start.run.location} are: {steps}. Name "
                "one of those. A run keeps more of them with `keep_every`."
            )
        binding = start.run.binding()
        theirs = binding and binding.settings.get(f"{start.run.stage}.optimizer")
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

    def summary(self) -> Iterator[str]:
        yield from super().summary()
        if (earlier := self.model.earlier_rows) and (manifest := self.mixture.folder.manifest()):
            epochs = (earlier + min(manifest.rows, self.step * self.model.block.batch_rows)) / manifest.rows
            yield f"  It read on from row {earlier % manifest.rows:,}: {epochs:.2f} epochs over the whole line."

    def plan(self) -> Iterator[str]:
        block, work = planned_block(self.recipe, self.name), self.workload()
        steps = "Steps" if work.steps is None else counted(work.steps, "steps")
        yield self.title
        yield f"  {steps} of {block.batch_rows * self.mixture.block.seq_len:,} tokens"
        yield from self.optimizer_plan()
        if work.steps is None and not self.block.batch_rows:
            yield "  The batch and the rate will follow from the mixture's size. These are for 30B tokens."
        if start := block.start or self.recipe.model.load:
            yield f"  Starts from {start}" + (f", at step {block.from_step:,}" if block.from_step else "")
        if not (parameters := work.parameters):
            return
        yield f"  {parameters:,} parameters"
        checkpoint, model = size_text(parameters * _CHECKPOINT_BYTES_PER_PARAMETER), size_text(parameters * 4)
        yield f"  Storage: {block.keep_checkpoints} checkpoints of up to {checkpoint}, and a model of {model}"

    def planned_steps(self) -> int | None:
        rows = mixture_rows(as_planned(self.recipe))
        return rows and planned_block(self.recipe, self.name).steps(rows, self.mixture.block.seq_len)

    def prompt_to_try(self, toy_prompt: str | None) -> str:
        return "PROMPT"

    def preview(self) -> Preview:
        return self.mixture.preview()


class SftStage(SupervisedStage):
    """Packs conversations into rows, and trains on their answers."""

    def seq_len(self, context: int) -> int:
        return row_length(self.recipe, self.name, context, not is_stored(self.recipe, self.name))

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
            self.check_records(image_size, GLANCE if packs_at_once else None)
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

    def verification(self, arguments: str) -> Iterator[Check]:
        yield from super().verification(arguments)
        if prepared := read_prepared(self.folder):
            yield from (Check(partial(read_part, self.folder, part)) for part in prepared.parts)

    def plan(self) -> Iterator[str]:
        yield self.title
        yield f"  {counted(self.block.epochs, 'epochs')}, in steps of {counted(self.block.batch_rows, 'packed rows')}"
        yield from self.optimizer_plan()
        if self.block.max_steps:
            yield f"  Ends after {counted(self.block.max_steps, 'steps')} at most"
        if self.block.replay:
            yield f"  {self.block.replay.share:.0%} of the tokens are plain text, as replay"

    def planned_steps(self) -> int | None:
        block = self.block
        if not (is_stored(self.recipe, self.name) and (prepared := read_prepared(self.folder))):
            return block.max_steps
        steps = block.epochs * math.ceil(prepared.rows / block.batch_rows)
        return min(steps, block.max_steps or steps)

    def summary(self) -> Iterator[str]:
        yield from super().summary()
        if prepared := read_prepared(self.folder):
            yield f"  An epoch has {counted(prepared.rows, 'rows')}, {prepared.fill:.1%} full."
            yield from loss_lines(prepared.sets)

    def preview(self) -> Preview:
        model = self.previewed_model()
        prompter, read_sets = model.prompter, partial(stage_examples, model)

        def conversations(name: str, examples: ExampleSet) -> Iterator[Example]:
            for chunk in examples:
                ids, supervised = chunk.examples.ids, chunk.examples.supervised
                for at, (start, end) in enumerate(itertools.pairwise(ids.bounds)):
                    label = f"{name or 'conversation'} {chunk.numbers[at]}{', held out' if chunk.held_out[at] else ''}"
                    yield Example.of(label, prompter.vocabulary.decode, ids[at], supervised[start:end])

        def tallies() -> dict[str, Tally]:
            sets = read_sets()
            deque(itertools.chain(*sets.values()), maxlen=0)  # a set counts its records as they are read
            return weighted({name: examples.tally() for name, examples in sets.items()}, self.block.dataset)

        sets = {name: each for name, each in read_sets().items() if isinstance(each, SetExamples)}
        turns = itertools.zip_longest(*(conversations(name, examples) for name, examples in sets.items()))
        return Preview((example for turn in turns for example in turn if example), tallies)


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
        vision, row = model.vision, self.seq_len(model.config.context)
        if vision.tokens >= row:
            raise RecipeError(
                f"An image takes {vision.tokens:,} tokens, which leaves no room in the rows of {self.name}, of "
                f"{row:,}. Raise {self.name}.seq_len, start from a model with a longer context, or use DINOv2 with a "
                "smaller `image_size`."
            )
        return vision.side

    def plan(self) -> Iterator[str]:
        yield from super().plan()
        if encoder := encoder_of(self.recipe, self.name):
            yield f"  Adds the vision encoder {encoder.location}"

    def with_encoder(self, work: TrainingMemory) -> TrainingMemory:
        encoder = planned_encoder(self.recipe, self.name)
        learns = getattr(self.block, "train_encoder", False)
        frozen = (0 if learns else encoder.parameters) + (work.config.parameters if self.name == "vlm" else 0)
        others = encoder.parameters + encoder.projector_parameters(work.config)
        shape = (encoder.layers, encoder.width) if learns else (0, 0)
        return replace(work, encoder_parameters=others, frozen_parameters=frozen, encoder_shape=shape)

    def prompt_to_try(self, toy_prompt: str | None) -> str:
        return '"Describe the image." --image FILE'

    def preview(self) -> Preview:
        return replace(super().preview(), has_images=True)


def loss_lines(tallies: Mapping[str, Tally]) -> Iterator[str]:
    """Yields a line for each way in which records, or parts of them, were not trained on."""
    for name, tally in tallies.items():
        of = f"of {counted(tally.records, 'records')}" + (f" of {name}" if name else "")
        if tally.cut:
            yield f"  Cut to a row's length: {tally.cut:,} {of}."
        for reason, count in tally.dropped.items():
            yield f"  Dropped, {reason}: {count:,} {of}. The first is {printable(tally.first_dropped[reason])}"
        for kind, count in tally.omitted.items():
            yield f"  Warning: the chat template leaves out {kind}, in {count:,} {of}. {REMEDY}"
        for field, count in tally.unread.items():
            yield f"  Plays no part: the field `{printable(field)}`, in {count:,} {of}."
