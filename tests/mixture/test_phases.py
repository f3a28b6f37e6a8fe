"""Shares that change along a mixture. test_order.py has the plan's properties, and test_materialize.py a real kill."""

import re
from collections import Counter

import pytest
from support import build_mixture, exact_digest, project, read_rows, stream_of

from tokenloom.errors import ChangedError, DataError
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.mixture.clean import clean, plan_cleaning
from tokenloom.tasks.mixture.trace import Tracer
from tokenloom.tasks.reports.plan import Gpu, plan_lines
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.prepare import pretrain_job

PHASES = "[{tokens: 1001}, {tokens: 500, shares: {web: 1}}, {tokens: 2000, shares: {web: 60%, code: 40%}}]"
SETTINGS = ["mixture.total_tokens=null", "mixture.sources.code.share=1", "mixture.sources.web.share=null"]
SETTINGS += [f"mixture.phases={PHASES}", "mixture.shard_rows=20"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    recipe = project(home := tmp_path_factory.mktemp("phases"), *SETTINGS)
    return home, recipe, build_mixture(recipe)


def test_each_phase_has_its_quotas_of_the_streams_that_a_mixture_without_phases_has(built):
    home, recipe, folder = built
    exact_digest(recipe)
    rows = read_rows(folder.location)
    tokens = [row["source"] for row in rows for _ in row["input_ids"][1:]]
    found = [Counter(tokens[:1001]), Counter(tokens[1001:1501]), Counter(tokens[1501:])]
    assert found == [{"code": 1001}, {"web": 500}, {"code": 800, "web": 1200}]
    shares = ["mixture.sources.code.share=0.5144", "mixture.sources.web.share=0.4856"]
    plain = read_rows(build_mixture(project(home, "name=plain", "mixture.total_tokens=3501", *shares)).location)
    assert all(stream_of(rows, name) == stream_of(plain, name) for name in ("code", "web"))
    assert "| 3 | 32 | 2,000 | 800 (40.0%) | 1,200 (60.0%) |" in folder.store.read(folder.report_key).decode()
    assert re.search(
        r"total +3,501 +74\n.*\n +1 +0 +1,001 +1,001 \(100", "\n".join(plan_lines(recipe, Gpu("H100", 989, 0.4, 80)))
    )


def test_rows_and_documents_lead_to_each_other_across_phases(built):
    _, recipe, folder = built
    tracer, rows = Tracer(folder, recipe.mixture, folder.plan()), {}
    for number, row in enumerate(read_rows(folder.location)):
        documents = tracer.row(number).documents
        assert sum(each.tokens for each in documents) == len(row["input_ids"]) - 1
        for each in documents:
            rows.setdefault(each.name, set()).add(number)
    assert rows == {name: set(each.rows) for name in rows for each in tracer.document(name) if each.rows}


def test_training_takes_every_token_and_records_the_scheduler_of_its_phase(built):
    recipe = resolve(built[1])
    stage_of(recipe, "pretrain").bind()
    list(train(pretrain_job(recipe)))
    folder = train_folder(recipe, "pretrain")
    assert (folder.model().standing.step, folder.model().standing.tokens) == (10, {"code": 1801, "web": 1700})
    assert folder.checkpoint(5).standing.scheduler["consumed"] == {"code": 3 * 48, "web": 5 * 48}


def test_other_phases_are_a_change_and_another_order_of_their_keys_is_none(built):
    def check(*settings):
        stage_of(resolve(project(built[0], *SETTINGS, *settings)), "mixture").check_binding()

    check(
        f"mixture.phases={PHASES.replace('web: 60%, code: 40%', 'code: 0.40, web: 0.6')}", "mixture.total_tokens=3501"
    )
    with pytest.raises(ChangedError, match=r"mixture\.phases"):
        check(f"mixture.phases={PHASES.replace('web: 60%, code: 40%', 'web: 40%, code: 60%')}")


def test_the_last_shard_is_built_again_from_the_sources_after_cleaning(tmp_path):
    folder = build_mixture(recipe := project(tmp_path, *SETTINGS))
    before = exact_digest(recipe)
    clean(folder.store, plan_cleaning(folder.store))
    folder.store.delete(folder.shard_key(3))
    build_mixture(recipe)
    assert exact_digest(recipe) == before


def test_a_source_too_small_for_all_its_phases_is_named(tmp_path):
    with pytest.raises(DataError, match=r"(?s)web has .* its quota is 31,200.*tokens of mixture\.phases"):
        build_mixture(project(tmp_path, *SETTINGS, f"mixture.phases={PHASES.replace('500', '30K')}"))
