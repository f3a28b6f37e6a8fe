"""`sample` as a stage. Its work is in `tasks/sample/`, and its flow in `flows/sample.py`."""

from collections.abc import Iterator, Sequence

from tokenloom.storage.samples import SampleFolder, sample_folder
from tokenloom.tasks.common.text import counted
from tokenloom.tasks.evaluate.inputs import Source, source_of
from tokenloom.tasks.model.sources import Pretrained
from tokenloom.tasks.stages.base import StageInput
from tokenloom.tasks.stages.evaluate import check_model
from tokenloom.tasks.stages.memory import this_machine
from tokenloom.tasks.stages.rl import ProblemStage


class SampleStage(ProblemStage):
    @property
    def folder(self) -> SampleFolder:
        return sample_folder(self.recipe)

    @property
    def owner(self) -> str:
        return self.block.name or self.recipe.name

    @property
    def source(self) -> Source:
        return source_of(self.recipe, self.recipe.sampled_model)

    def ranks(self) -> int:
        return this_machine(self.block.device, self.block.ranks, self.block.precision, self.block.memory_gb)[1]

    def is_done(self) -> bool:
        return self.folder.sampled() is not None

    def progress(self) -> str:
        if sampled := self.folder.sampled():
            return f"{sampled.solved:,} of {counted(sampled.problems, 'problems')} solved"
        return counted(len(self.folder.numbers("results", r"(\d+)/result.json")), "parts") + " finished"

    def dependencies(self) -> list[str]:
        return [self.recipe.sampled_model]

    def inputs(self) -> Iterator[StageInput]:
        if isinstance(source := self.source, Pretrained):
            yield self.model_input("sample.model", source.location, source)
        else:
            yield StageInput.of_stage("sample.from", source.folder, source.model)
        yield from self.data_inputs()

    def preflight(self, pending: Sequence[str]) -> None:
        if self.recipe.sampled_model not in pending:
            check_model(self.recipe, self.recipe.sampled_model, self.name, "sample.model")
        self.check_records()
        self.check_grading()
