"""A build that fails on its data harms no other, and loses only what has changed."""

import pytest
import support
from checkouts import code, write_files
from support import build_mixture, project, snapshot, texts, write_jsonl

from tokenloom.errors import DamagedError, DataError
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.tasks.mixture.manifest import write_manifest
from tokenloom.tasks.stages.registry import stage_of


def fail_on_change(recipe, change):
    """Builds with a change to `web` once the tokenizer is trained, and `code` is tokenized."""

    def tokenize_unit(job, real=support.tokenize_unit):
        if job.source.name == "code":
            real(job)
        else:
            late.append(job)
        if (job.source.name, job.number) == ("code", 0):  # a wave is worked from its end
            change()
            list(map(real, late))

    late = []
    with pytest.MonkeyPatch.context() as patch, pytest.raises(DataError, match="changed"):
        patch.setattr(support, "tokenize_unit", tokenize_unit)
        build_mixture(recipe, wave=100)


def edit_pages(home):
    write_jsonl(home / "web.jsonl", [{"text": text.replace("loom", "spindle")} for text in texts()])


def test_nothing_is_deleted_under_a_second_build(tmp_path):
    recipe = project(tmp_path)
    folder = mixture_folder(recipe)
    with stage_of(recipe, "mixture").attempt():
        fail_on_change(recipe, lambda: edit_pages(tmp_path))
        assert folder.binding() and folder.file_lists() and folder.store.exists(folder.tokenizer_key)


@pytest.mark.parametrize("origin", ["files", "folders"])
def test_a_change_during_a_build_costs_only_the_changed_units(tmp_path, origin):
    write_files(tmp_path / "notes", {f"{number}.py": code(number) for number in range(30)})
    changes = {
        "files": lambda: edit_pages(tmp_path),
        "folders": lambda: write_files(tmp_path / "notes", {"0.py": "spindle = 1\n" * 99}),
    }
    recipe = project(tmp_path, *[f"mixture.sources.web.dataset.folders={tmp_path}/notes"] * (origin == "folders"))
    fail_on_change(recipe, changes[origin])
    before = snapshot(tmp_path / "store/pieces")
    plan = build_mixture(recipe).plan()
    assert {part.key for part in plan.streams["code"].parts} <= {path.parent.name for path in before}
    assert before.items() <= snapshot(tmp_path / "store/pieces").items()


@pytest.mark.parametrize("lost", ["tokenizer.json", "settings.json"])
def test_a_mixture_is_not_finished_without_its_tokenizer_or_settings(tmp_path, lost):
    folder = build_mixture(project(tmp_path))
    folder.store.delete(folder.key(lost))
    with pytest.raises(DamagedError, match="--restart mixture"):
        write_manifest(folder, folder.plan(), folder.manifest().sources)
    assert folder.is_whole() == (lost != "tokenizer.json")
