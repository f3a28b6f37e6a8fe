"""From conversations to packed rows, and from those to a model."""

import itertools
import json
import random
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import build_mixture, project, write_jsonl

from tokenloom.configs.blocks import DatasetBlock
from tokenloom.configs.training import ModelBlock
from tokenloom.errors import ChangedError, DataError
from tokenloom.storage.examples import read_part, write_prepared
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.common.rng import chance
from tokenloom.tasks.data.conversations import Turn
from tokenloom.tasks.data.mixing import is_held_out, mixed
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.evaluate.inputs import held_out_texts
from tokenloom.tasks.model.sampler import DecoderSampler
from tokenloom.tasks.model.samples import Request, Sampling
from tokenloom.tasks.model.weights import read_decoder
from tokenloom.tasks.reports.plan import planned_steps
from tokenloom.tasks.reports.preview import preview_of
from tokenloom.tasks.rl.problems import load_problems
from tokenloom.tasks.stages.checks import preflight
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.supervised import RECORDS_CHECKED_EARLY
from tokenloom.tasks.stages.verify import verify
from tokenloom.tasks.train import packing
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.packing import best_fit
from tokenloom.tasks.train.prepare import check_conversations_fit, pack_conversations, sft_job, stage_examples
from tokenloom.tasks.train.start import StageModel, row_length
from tokenloom.tasks.train.tokenizer_files import read_prompter

LONG = "long " * 99


def chats(path, answers):
    return write_jsonl(path, [{"prompt": f"{n}?", "completion": str(answer)} for n, answer in enumerate(answers)])


@pytest.fixture
def tuning(named, tmp_path):
    def recipe(dataset, *more, name=""):
        dataset = dataset if isinstance(dataset, dict) else {"files": dataset}
        settings = (
            f"dataset={json.dumps(dataset, default=str)}",
            "from=tiny/pretrain",
            "batch_rows=4",
            "holdout=0.2",
            "threads=1",
            *more,
        )
        return named(tmp_path.name + name, "pretrain=null", "mixture=null", *(f"sft.{each}" for each in settings))

    return recipe


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(packing, "PART_BYTES", 1000)
    monkeypatch.setattr(packing, "_LEAST_ROWS", 3)


@pytest.fixture(scope="module")
def decode(home):
    return read_prompter(train_folder(project(home), "pretrain")).vocabulary.decode


def answers_in(batches, decode):
    return "".join(decode(batch.ids[:, 1:][batch.supervised]) for batch in batches).split("<|im_end|>")[:-1]


def epochs_of(loader, decode):
    return [answers_in(map(loader.batch, steps), decode) for steps in np.split(np.arange(loader.steps), loader.epochs)]


@pytest.mark.parametrize("batch_rows", [1, 4, 23])
def test_each_epoch_trains_on_every_answer_once_and_on_none_that_is_held_out_or_too_long(
    tuning, tmp_path, decode, small_parts, batch_rows
):
    recipe = tuning(chats(tmp_path / "a.jsonl", [*range(150), LONG]), f"batch_rows={batch_rows}")
    prepared = pack_conversations(recipe)
    tally, loader = prepared.sets[""], sft_job(recipe).loader
    (first, second), held_out = epochs_of(loader, decode), answers_in(loader.held_out(99).values(), decode)
    assert len(prepared.training) > 5
    assert first != second
    assert sorted(map(int, first + held_out)) == sorted(map(int, second + held_out)) == list(range(150))
    assert (tally.records, tally.dropped, tally.held_out) == (151, {"longer than a row": 1}, len(held_out))
    assert f"{tmp_path}/a.jsonl, line 151: it has" in tally.first_dropped["longer than a row"]
    assert [len(loader.batch(step)) for step in range(loader.steps // 2 - 1)] == [batch_rows] * (loader.steps // 2 - 1)
    assert len(loader.held_out(3)["answers"]) == 3


def test_sorted_conversations_are_shuffled_over_all_parts(tuning, tmp_path, decode, small_parts):
    pack_conversations(recipe := tuning(chats(tmp_path / "a.jsonl", ["a"] * 200 + ["b"] * 200), "holdout=0"))
    order = "".join(epochs_of(sft_job(recipe).loader, decode)[0])
    assert all(set(order[at : at + 25]) == {"a", "b"} for at in range(0, 400, 25))


def test_packed_examples_do_not_see_each_other_even_where_no_end_of_text_parts_them(tuning, home, tmp_path):
    model = shutil.copytree(f"{train_folder(project(home), 'pretrain').location}/model", tmp_path / "model")
    (model / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}")
    recipe = tuning(chats(tmp_path / "a.jsonl", range(9)), "holdout=0")
    loaded = {"model": ModelBlock(load=str(model)), "sft": recipe.sft.model_copy(update={"start": None})}
    recipe = recipe.model_copy(update=loaded)
    pack_conversations(recipe)
    batch, decoder = sft_job(recipe).loader.batch(0), read_decoder(train_folder(project(home), "pretrain"))
    ids, positions = torch.tensor(batch.ids[:1, :-1]), torch.tensor(batch.positions[:1])
    _, start, end, *_ = np.flatnonzero(batch.positions[0] == 0)
    assert (ids[0, start:end] == 0).sum() == 2
    together, alone = decoder(ids, positions), decoder(ids[:, start:end], torch.arange(end - start)[None])
    torch.testing.assert_close(together[:, start:end], alone)
    assert not batch.supervised[0, [start - 1, end - 1]].any()


def test_a_cut_conversation_keeps_its_start_without_an_end_of_turn_unless_no_answer_fits(tuning, tmp_path, decode):
    records = [{"prompt": "a", "completion": LONG}, {"prompt": LONG, "completion": "b"}]
    recipe = tuning(write_jsonl(tmp_path / "a.jsonl", records), "overlong=cut", "holdout=0")
    tally = pack_conversations(recipe).sets[""]
    assert (tally.cut, tally.training, tally.dropped) == (1, 1, {"longer than a row": 1})
    batch = sft_job(recipe).loader.batch(0)
    assert batch.ids.shape == (1, 49)
    assert batch.supervised[0, -1]
    assert LONG.startswith(decode(batch.ids[:, 1:][batch.supervised]))


def test_a_late_bad_record_is_refused_before_any_stage_and_leaves_the_name_free(tuning, tmp_path):
    data = chats(tmp_path / "late.jsonl", range(RECORDS_CHECKED_EARLY + 1))
    good, place = data.read_text(), f"late.jsonl, line {RECORDS_CHECKED_EARLY + 2}: "
    data.write_text(good + "{}\n")
    with pytest.raises(DataError, match=place):
        preflight(project(tmp_path, "sft.dataset.files=" + str(data)), ["mixture", "pretrain", "sft"])
    preflight(recipe := tuning(data), ["sft"])
    with pytest.raises(DataError, match=place), stage_of(recipe, "sft").attempt():
        pack_conversations(recipe)
    data.write_text(good)
    with stage_of(recipe, "sft").attempt():
        assert pack_conversations(recipe).sets[""].records == RECORDS_CHECKED_EARLY + 1


def test_conversations_that_are_all_too_long_are_explained(tuning, tmp_path):
    with pytest.raises(DataError, match=r"line 1: it has \d+ tokens, and a row 48.*sft.overlong to cut"):
        pack_conversations(tuning(chats(tmp_path / "a.jsonl", [LONG] * 9)))


@given(st.lists(st.integers(1, 20), max_size=40))
def test_packing_places_each_example_once_and_leaves_no_two_rows_that_would_fit_in_one(lengths):
    rows = best_fit(lengths, 20)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    filled = sorted(sum(lengths[index] for index in row) for row in rows)
    assert all(size <= 20 for size in filled)
    assert len(filled) < 2 or filled[0] + filled[1] > 20


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 9)), min_size=1, max_size=4))
def test_a_mix_has_its_sets_by_weight_and_every_example_about_equally_often(sets):
    block = DatasetBlock(mix={str(n): {"files": "a", "weight": weight} for n, (_, weight) in enumerate(sets)})
    times = Counter(mixed({str(n): 100 * n + np.arange(size) for n, (size, _) in enumerate(sets)}, block, 0).tolist())
    by_set = [[times[100 * n + index] for index in range(size)] for n, (size, _) in enumerate(sets)]
    scale = max(size / weight for size, weight in sets)
    assert all(1 <= min(each) >= max(each) - 1 for each in by_set)
    assert all(abs(sum(each) - scale * weight) <= 0.5 for each, (_, weight) in zip(by_set, sets, strict=True))


def test_sets_are_mixed_by_weight_and_each_has_its_own_held_out_loss(tuning, tmp_path, decode):
    sets = {"many": {"files": chats(tmp_path / "a.jsonl", ["a"] * 100), "weight": "25%"}}
    sets["few"] = {"files": chats(tmp_path / "b.jsonl", ["b"] * 30), "weight": "75%"}
    prepared = pack_conversations(recipe := tuning({"mix": sets}))
    loader, many = sft_job(recipe).loader, prepared.sets["many"].training
    assert Counter(epochs_of(loader, decode)[0]) == {"a": many, "b": 3 * many}
    held_out = {name: answers_in([batch], decode) for name, batch in loader.held_out(99).items()}
    assert held_out == {"many": ["a"] * (100 - many), "few": ["b"] * prepared.sets["few"].held_out}
    assert preview_of(stage_of(recipe, "sft")).tallies() == prepared.sets

    stage_of(recipe, "sft").bind()
    with pytest.raises(ChangedError, match=r"sft.dataset.mix.few.weight: stored 0.75, now 2.0"):
        stage_of(tuning({"mix": sets | {"few": sets["few"] | {"weight": 2}}}), "sft").check_binding()
    with pytest.raises(DataError, match=r"mix.few has \d+ examples.*repeated up to 1,000 times"):
        preflight(tuning({"mix": sets | {"few": sets["few"] | {"weight": 1e6}}}, name="2"), ["sft"])


def test_sets_with_like_names_keep_their_own_held_out_rows(tuning, tmp_path, decode):
    sets = {name: {"files": chats(tmp_path / f"{name}.jsonl", [name] * 30)} for name in ("a", "a-")}
    pack_conversations(recipe := tuning({"mix": sets}))
    held_out = sft_job(recipe).loader.held_out(99)
    assert {name: set(answers_in([batch], decode)) for name, batch in held_out.items()} == {"a": {"a"}, "a-": {"a-"}}


def test_max_steps_ends_the_stage_within_an_epoch_and_the_schedule_spans_those_steps(tuning, tmp_path):
    pack_conversations(recipe := tuning(chats(tmp_path / "a.jsonl", range(150)), "max_steps=3", "warmup=0"))
    rates = [each.values["learning_rate"] for each in list(train(sft_job(recipe)))[1:]]
    assert rates == pytest.approx([0.0078, 0.55 * 0.0078, 0.00078])
    assert train_folder(recipe, "sft").model().standing.step == planned_steps(recipe, "sft") == 3


def test_replay_has_its_share_of_the_tokens_all_supervised_and_its_own_held_out_loss(tuning, home, tmp_path, decode):
    files, replay = chats(tmp_path / "a.jsonl", range(150)), f"replay.dataset.files={home}/web.jsonl"
    prepared = pack_conversations(recipe := tuning(files, replay, "replay.share=25%", "epochs=1"))
    loader = sft_job(recipe).loader
    rows = [read_part(train_folder(recipe, "sft"), part) for part in prepared.training]
    examples = [
        (decode(ids), supervised)
        for part in rows
        for ids, supervised in zip(
            *(np.split(each, np.flatnonzero(part.opens)[1:]) for each in (part.ids.values, part.supervised)),
            strict=True,
        )
    ]
    plain = [
        (text, supervised) for text, supervised in examples if not text.startswith("<|endoftext|><|im_start|>user")
    ]
    assert sum(len(each) for _, each in plain) == pytest.approx(sum(len(each) for _, each in examples) / 4, rel=0.02)
    assert all(each[1:].all() and not each[0] for _, each in plain)
    assert any(text.startswith("<|endoftext|>Page ") for text, _ in plain)
    assert sorted(loader.held_out(9)) == ["answers", "replay"]
    assert preview_of(stage_of(recipe, "sft")).tallies() == prepared.sets
    with pytest.raises(
        DataError, match=r"replay: its share asks for [\d,]+ tokens.*lower `share` to (0\.\d+)"
    ) as refused:
        pack_conversations(tuning(files, replay, "replay.share=99%", name="2"))
    share = str(refused.value).rpartition(" ")[2].rstrip(".")
    assert pack_conversations(tuning(files, replay, f"replay.share={share}", name="3")).rows > prepared.rows


@pytest.mark.parametrize(("source", "kind"), [("web.jsonl", "text"), ("code.parquet", "repository")])
def test_replay_leaves_out_what_the_mixture_held_out(tuning, home, tmp_path, source, kind):
    replay = f"replay={{dataset: {{files: {home}/{source}}}, kind: {kind}, share: 0.99999}}"
    recipe = tuning(chats(tmp_path / "a.jsonl", range(9)), replay)
    sets = stage_examples(StageModel(recipe, "sft"))
    with pytest.raises(DataError, match="its share asks for"):  # so it was read to its end
        list(itertools.chain(*sets.values()))
    held_out = held_out_texts(mixture_folder(project(home)), 10**9)[source.partition(".")[0]]
    assert sets["replay"].tally().dropped["held out of the mixture"] == len(held_out)


@pytest.fixture
def long_context(tuning, home, tmp_path):
    model = shutil.copytree(f"{train_folder(project(home), 'pretrain').location}/model", tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 9000}))

    def recipe(sizes, name, **keys):
        files = chats(tmp_path / f"{name}.jsonl", ["\x01" * size for size in sizes])
        found = tuning(files, "holdout=0", name=name)
        return found.filled(model=ModelBlock(load=str(model)), sft=found.sft.filled(start=None, **keys))

    return recipe


@pytest.mark.parametrize(
    ("sizes", "keys", "row", "kept"),
    [
        ([5] * 3, {}, 4096, 3),
        ([5, 5000], {}, 5120, 2),
        ([8970], {}, 9000, 1),
        ([5] * 9 + [9500], {}, 4096, 9),
        ([5, 5000], {"seq_len": 100, "overlong": "drop"}, 100, 1),
        ([5, 5000], {"edition": 1, "overlong": "drop"}, 4096, 1),
    ],
)
def test_rows_grow_to_the_longest_conversation_that_the_context_holds(long_context, sizes, keys, row, kept):
    prepared = pack_conversations(long_context(sizes, "a", **keys))
    assert (prepared.seq_len, prepared.sets[""].training) == (row, kept)


@pytest.mark.parametrize("keys", [{}, {"seq_len": 100}])
def test_losing_over_a_tenth_of_the_conversations_stops_the_stage(long_context, keys):
    with pytest.raises(DataError, match=r"2 of 10 conversations do not fit.*line 9.*sft.overlong.*sft.seq_len"):
        pack_conversations(long_context([5] * 8 + [9500] * 2, "a", **keys))


def test_conversations_that_open_with_one_greeting_are_held_out_by_what_follows(tuning, tmp_path):
    hello = [["o", ""]]
    records = [{"history": hello, "prompt": f"{n // 2}", "completion": "a"} for n in range(400)]
    held_out = pack_conversations(tuning(write_jsonl(tmp_path / "a.jsonl", records))).sets[""].held_out
    assert 50 < held_out < 110


@pytest.mark.parametrize("holdout", [0.1, 0.4])
def test_a_holdout_that_would_take_none_or_most_stops_the_stage(tuning, tmp_path, holdout):
    asked = next(str(n) for n in range(99) if 0.1 < chance("holdout", str(n)) < 0.4)
    records = [{"prompt": asked, "completion": str(n)} for n in range(300)]
    with pytest.raises(DataError, match=r"sft.holdout is 0.\d, but (0|300) of a set's 300"):
        pack_conversations(tuning(write_jsonl(tmp_path / "a.jsonl", records), f"holdout={holdout}"))


def test_credentials_are_left_out_of_conversations_and_replay_and_never_shown(tuning, tmp_path, decode):
    key, password = "ghp_" + "aB3d" * 9, {"password": "tr0ub4dor&3x"}
    asked, said = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
    leaks = [
        [{"role": "system", "content": key}, asked, said],
        [asked, said, asked | {"content": key}, said],
        [asked, said | {"reasoning_content": key}],
        [asked, said | {"tool_calls": [{"name": "f", "arguments": password}]}],
        [asked, said | {"tool_calls": [{"name": "f", "arguments": json.dumps(password)}]}],
        [asked, said, {"role": "tool", "content": {"out": f"a\n{key}"}}, said],
    ]
    records = [{"messages": each} for each in [*leaks, [asked, said]]]
    records += [
        {"messages": [asked, said], "tools": [{"name": "f", "description": key}]},
        {"messages": [{"role": key}]},
    ]
    files = {"files": write_jsonl(tmp_path / "a.jsonl", records), "skip_bad_records": True}
    replay = f"replay.dataset.files={write_jsonl(tmp_path / 'b.jsonl', [{'text': key}, {'text': 'plain ' * 9}])}"
    prepared = pack_conversations(recipe := tuning(files, "holdout=0", replay))
    assert [each.dropped["holds a credential"] for each in prepared.sets.values()] == [7, 1]
    assert "line 1: turn 1, line 1, GitHub token: ***" in prepared.sets[""].first_dropped["holds a credential"]
    assert "ghp_" not in str(prepared) + decode(sft_job(recipe).loader.batch(0).ids.ravel())
    kept = preview_of(stage_of(tuning(files, "secrets=false", name="2"), "sft")).tallies()
    assert "holds a credential" not in kept[""].dropped


def test_a_new_run_gets_rows_of_4096_tokens_to_begin_with_and_a_stored_one_keeps_its_own(tuning, tmp_path):
    recipe = tuning(chats(tmp_path / "a.jsonl", range(9)))
    assert [row_length(recipe, "sft", context) for context in (48, 131_072)] == [48, 4096]
    write_prepared(train_folder(recipe, "sft"), replace(pack_conversations(recipe), seq_len=32_768))
    assert row_length(recipe, "sft", 131_072) == sft_job(recipe).loader.seq_len == 32_768
    assert row_length(recipe, "sft", 131_072, anew=True) == 4096


def test_rl_mixes_its_sets_by_weight_and_skips_bad_problems_if_told_to(named, home, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"question": f"{n}?", "answer": n} for n in range(12)])
    write_jsonl(tmp_path / "b.jsonl", [{"ask": "f", "test_list": ["assert f()"]}, {"ask": "no tests"}])
    more = f"{{files: {tmp_path}/b.jsonl, weight: 1, columns: {{text: ask}}, skip_bad_records: true}}"
    recipe = named(
        "mixed", f"rl.dataset.mix={{sums: {{files: {tmp_path}/a.jsonl, weight: 3}}, code: {more}}}", "rl.holdout=0"
    )
    problems = load_problems(recipe.rl, read_prompter(train_folder(project(home), "pretrain")), 1000, 0)
    assert [each.problem.name for each in problems.training] == [*(f"sums/{n}" for n in range(12)), *["code/0"] * 4]
    assert problems.tallies["code"].dropped == {"no known layout": 1}


def test_rl_poses_a_list_of_messages_and_a_system_field_alike(named, home, tmp_path):
    turns = [{"role": "system", "content": "End with ####."}, {"role": "user", "content": "1 + 1?"}]
    records = [{"prompt": turns, "answer": "2"}, {"system": "End with ####.", "prompt": "1 + 1?", "answer": "2"}]
    recipe = named("told", f"rl.dataset.files={write_jsonl(tmp_path / 'a.jsonl', records)}", "rl.holdout=0")
    prompter = replace(read_prompter(train_folder(project(home), "pretrain")), chat=True)
    asked = "<|im_start|>system\nEnd with ####.<|im_end|>\n<|im_start|>user\n1 + 1?<|im_end|>\n"
    wanted = f"<|endoftext|>{asked}<|im_start|>assistant\n"
    assert [
        prompter.vocabulary.decode(each.prompt) for each in load_problems(recipe.rl, prompter, 1000, 0).training
    ] == [wanted] * 2


@pytest.mark.slow
def test_sft_lowers_the_held_out_loss_teaches_the_end_of_turn_and_resumes_exactly(tuning, home, tmp_path, small_parts):
    draw = random.Random(0)
    files = chats(tmp_path / "a.jsonl", [f"It is {draw.choice('ab')}." for _ in range(200)])
    settings = ("epochs=8", "learning_rate=1e-2", "keep_every=50", "checkpoint_every=50")
    whole, resumed = (tuning(files, *settings, name=name) for name in "12")
    pack_conversations(whole)
    list(train(sft_job(whole)))
    folder = train_folder(whole, "sft")
    before, after = (each.values["answers"] for each in folder.model().standing.held_out)
    assert after < 0.5 < 4 < before

    prompter = read_prompter(folder)
    requests = [Request(tuple(prompter.encode(f"{n}?").tolist()), (0,)) for n in range(200, 220)]

    def ended(model):
        samples = DecoderSampler(read_decoder(model)).sample(requests, Sampling(12, 0, prompter.stop_ids[:1]))
        return sum(sample.stopped for (sample,) in samples)

    assert (ended(train_folder(project(home), "pretrain")), ended(folder)) == (0, 20)

    pack_conversations(resumed)
    step = "checkpoints/step-00000050"
    shutil.copytree(f"{folder.location}/{step}", f"{train_folder(resumed, 'sft').location}/{step}")
    assert next(iter(list(train(sft_job(resumed))))).step == 51
    assert train_folder(resumed, "sft").model() == folder.model()

    Path(folder.location, "examples/train-00002.parquet").write_bytes(b"cut")
    (damage,) = verify(whole)[1]
    assert "train-00002.parquet does not match" in damage


def test_sft_still_holds_out_its_share_of_prompts_that_rl_has_too():
    prompts = [f"Task {number}" for number in range(20_000)]
    of_rl = {each for each in prompts if is_held_out(Problem("", each, "", None, task=each), 0.05, 2)}
    of_sft = {each for each in prompts if is_held_out((Turn("user", each), Turn("assistant", "a")), 0.01, 2)}
    assert (len(of_rl), len(of_sft - of_rl)) == pytest.approx((1000, 190), rel=0.2)


def test_conversations_that_will_not_fit_are_refused_before_pretraining(tmp_path):
    write_jsonl(tmp_path / "long.jsonl", [{"prompt": f"{number}", "completion": "long " * 99} for number in range(9)])
    build_mixture(recipe := project(tmp_path, f"sft.dataset.files={tmp_path}/long.jsonl"))
    with pytest.raises(DataError, match="sft: 9 of 9 conversations do not fit a row"):
        check_conversations_fit(recipe)
