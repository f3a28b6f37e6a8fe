import shutil

import pytest
from support import build_mixture, project

from tokenloom.storage.runs import train_folder
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.prepare import pretrain_job


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """A project whose mixture is built and whose 21 steps are trained."""
    home = tmp_path_factory.mktemp("training")
    build_mixture(project(home))
    stage_of(project(home), "pretrain").bind()
    list(train(pretrain_job(project(home))))
    return home


@pytest.fixture(scope="session")
def named(home):
    """Another run on that mixture."""
    return lambda name, *overrides: project(home, f"name={name}", "mixture.name=tiny", *overrides)


@pytest.fixture(scope="session")
def copy_checkpoint():
    def copy(source, target, step):
        shutil.copytree(
            *(f"{train_folder(each, 'pretrain').location}/checkpoints/step-{step:08d}" for each in (source, target))
        )

    return copy
