"""A model's lineage: the stages and mixtures that led to it, and what they trained on, as the store records it."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tokenloom.errors import DamagedError
from tokenloom.storage.batches import BatchFolder
from tokenloom.storage.examples import read_part, read_prepared
from tokenloom.storage.mixtures import Manifest, MixtureFolder
from tokenloom.storage.runs import Snapshot, TrainFolder, TrainState
from tokenloom.storage.stages import Binding, StageFolder
from tokenloom.tasks.data.tokenizer import Vocabulary

_DECONTAMINATED = "mixture.decontaminate.sets."


@dataclass(frozen=True)
class Ancestor:
    """A stage, up to the model that the next one started from."""

    folder: TrainFolder
    state: TrainState
    digest: str
    binding: Binding

    @property
    def name(self) -> str:
        return f"{self.folder.run}/{self.folder.stage}"


def lineage(folder: TrainFolder, model: Snapshot) -> list[Ancestor]:
    """Returns the stages up to this one, as far back as the store holds the very model that each started from."""
    found: list[Ancestor] = []
    with suppress(DamagedError):
        while binding := folder.binding():
            found.insert(0, Ancestor(folder, model.standing, model.digest, binding))
            if not (start := binding.inputs.get(f"{folder.stage}.from")):
                break
            location, _, step = start.location.partition("/checkpoints/step-")
            folder = TrainFolder(folder.store, location)
            is_kept = step and int(step) in folder.checkpoint_steps()
            before = folder.checkpoint(int(step)) if is_kept else folder.model()
            if not before or before.digest != start.digest:
                break
            model = before
    return found


def mixtures_of(stages: Sequence[Ancestor]) -> dict[str, tuple[Manifest, Binding]]:
    """Returns by name the mixtures that the stages trained on and that the store still holds."""
    found = {}
    for stage in stages:
        if named := stage.binding.inputs.get("mixture"):
            folder = MixtureFolder(stage.folder.store, named.location)
            with suppress(DamagedError):
                manifest = folder.manifest()
                binding = folder.binding() if manifest else None
                if manifest and binding and manifest.digest == named.digest:
                    found[posixpath.basename(named.location)] = manifest, binding
    return found


def samples_of(stages: Sequence[Ancestor]) -> dict[str, Binding]:
    """Returns by name each stage `sample` whose answers or problems the stages trained on."""
    named = (stage.binding.inputs.get(f"{stage.folder.stage}.sample") for stage in stages)
    folders = (StageFolder(stages[0].folder.store, each.location) for each in named if each)
    return {each.folder.removeprefix("runs/"): binding for each in folders if (binding := each.binding())}


def decontaminated_against(mixture: Binding) -> dict[str, str]:
    """Returns the location of each set that was kept out of a mixture, by the set's name."""
    names = mixture.settings.get(_DECONTAMINATED.rstrip("."), ())
    return {name: mixture.inputs[_DECONTAMINATED + name].location for name in names}


def trained_texts(stage: Ancestor) -> Iterator[str]:
    """Yields RL's prompts, or a tuning stage's conversations, with a line break for each special token."""
    vocabulary = Vocabulary(stage.folder.read_model("tokenizer.json")["tokenizer.json"])
    special = re.compile(vocabulary.special_pattern)
    return (special.sub("\n", vocabulary.decode(ids)) for ids in _trained_ids(stage))


def _trained_ids(stage: Ancestor) -> Iterator[list[int]]:
    if stage.folder.stage == "rl":
        for batch in range(stage.state.step):
            trajectories = BatchFolder.training(stage.folder, batch).trajectories()
            yield from (list(each.prompt_ids) for each in trajectories if not each.sample)
        return
    if not (prepared := read_prepared(stage.folder)):
        raise DamagedError(f"{stage.folder.location} has no packed rows.")
    for rows in (read_part(stage.folder, part) for part in prepared.training):
        for start, end in pairwise([*np.flatnonzero(rows.opens), len(rows.opens)]):
            yield rows.ids.values[start:end].tolist()
