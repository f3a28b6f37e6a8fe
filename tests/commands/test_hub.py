"""The bundled 30B recipe at a small total, through real workers and the real Hub client, against a local server."""

import pytest
from support import build_mixture, cli, exact_digest, repositories, snapshot, texts
from undo import Reader

from benchmarks.services.hub import STACK_NAME, HubServer, config
from tokenloom import load_recipe
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.tasks.mixture.fitting import freeze_tokenizer
from tokenloom.tasks.mixture.sources import sources_of
from tokenloom.tasks.mixture.streams import FirstPass
from tokenloom.tasks.mixture.tokenize import tokenize_unit
from tokenloom.tasks.reports.preview import preview_of
from tokenloom.tasks.stages.registry import stage_of

SMALL = (
    "mixture.total_tokens=8000",
    "mixture.seq_len=48",
    "mixture.shard_rows=100",
    "mixture.unit_bytes=10000",
    "mixture.tokenizer.train.vocab_size=400",
    "mixture.decontaminate=false",
)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with HubServer() as server:
        server.publish_nanocoder(repositories(), texts())
        yield server


def materialize(*settings, status=0, flags=()):
    options = [part for setting in (*SMALL, *settings) for part in ("--set", setting)]
    return cli("materialize", "nanocoder", "--workers", 2, *options, *flags, status=status)


def test_the_python_recipe_reads_its_sets_as_they_are_published_and_only_what_it_chooses(hub):
    pairs = [(f"Write f{number}.", f"def f{number}(): return {number}") for number in range(300)]
    hub.publish_python(repositories(), pairs, pairs[:20], unread="UNREAD")
    phases = "mixture.phases=[{tokens: 6000}, {tokens: 2000, shares: {python: 50%, exercises: 50%}}]"
    recipe = load_recipe(
        "nanocoder-python", [*SMALL, phases, "sft.dataset.mix.smoltalk=null", "rl=null", "evaluate=null"]
    )
    reader = Reader(build_mixture(recipe))
    exact_digest(recipe)
    assert set() < set(reader.trained("exercises")) <= {f"{task}\n\n{code}" for task, code in pairs}
    assert "src/m0.py" in (code := "".join(reader.trained("python"))) and "fim_middle" in code and "UNREAD" not in code
    answers = [
        text for each in preview_of(stage_of(recipe, "sft")).examples for text, is_answer in each.stretches if is_answer
    ]
    assert sorted(answers) == sorted(f"{code}<|im_end|>" for _, code in pairs[:20])


@pytest.mark.usefixtures("api")
def test_rate_limits_and_cut_bodies_leave_the_rows_as_they_are(hub):
    build_mixture(calm := load_recipe("nanocoder", [*SMALL, "store=calm"]))
    hub.log.clear()
    hub.fail("resolve", 429, times=None, every=13)
    hub.fail("host", "cut", times=None, every=5)
    output = materialize("store=rough")
    assert exact_digest(load_recipe("nanocoder", [*SMALL, "store=rough"])) == exact_digest(calm)
    assert hub.count("resolve", 429) > 1
    assert hub.count("api") <= 8  # two for each source, in the command and in the task that freezes the lists
    assert "rate limit is reached" in output


@pytest.mark.usefixtures("hub")
def test_a_wrong_config_is_refused_before_any_work(tmp_path):
    output = materialize("store=store", "mixture.sources.fineweb_edu.dataset.config=sample-100B", status=2)
    assert "mixture.sources.fineweb_edu: The data set HuggingFaceFW/fineweb-edu has no config sample-100B" in output
    assert not (tmp_path / "store/mixtures").exists()


@pytest.mark.usefixtures("api")
def test_a_vanished_revision_is_named_and_relisting_keeps_the_finished_pieces(hub, tmp_path):
    build_mixture(calm := load_recipe("nanocoder", [*SMALL, "store=calm"]))
    recipe = load_recipe("nanocoder", [*SMALL, "store=store"])
    folder = mixture_folder(recipe)
    with stage_of(recipe, "mixture").attempt():
        freeze_tokenizer(folder, recipe.mixture.tokenizer, sources_of(recipe.mixture))
        tokenize_unit(FirstPass(folder, recipe.mixture).next_wave(1, {})[0])
    finished = snapshot(tmp_path / "store/pieces")
    commit = folder.file_lists().sources["stack_v3"][0].url.partition("@")[2][:40]
    hub.publish(STACK_NAME, hub.files(STACK_NAME), [config("default", train="data/*")])
    hub.vanish(STACK_NAME, commit)

    output = materialize("store=store", status=1)
    assert f"{STACK_NAME} at commit {commit}" in output and "--relist stack_v3" in output
    materialize("store=store", flags=["--relist", "stack_v3"])
    assert finished and finished.items() <= snapshot(tmp_path / "store/pieces").items()
    assert exact_digest(recipe) == exact_digest(calm)
