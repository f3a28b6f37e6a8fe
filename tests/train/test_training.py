import re
import shutil
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import LOOKALIKES, build_mixture, project, read_rows, wait_for, write_jsonl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from tokenloom import TokenCreditScheduler, load_recipe
from tokenloom.configs.errors import DamagedError, DataError, PassingError, RecipeError, TokenloomError
from tokenloom.storage.arrays import Ragged
from tokenloom.storage.examples import read_examples
from tokenloom.storage.mixtures import MixtureFolder
from tokenloom.tasks.data.chat import Prompter, Turn, encode_conversations
from tokenloom.tasks.data.tokenizer_files import read_prompter, tokenizer_files
from tokenloom.tasks.data.vocabulary import Vocabulary
from tokenloom.tasks.folders import mixture_folder, run_folder
from tokenloom.tasks.mixture.tokenizer import load_tokenizer
from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.shape import Shape
from tokenloom.tasks.model.sources import read_shape
from tokenloom.tasks.preflight import preflight
from tokenloom.tasks.processes import Child
from tokenloom.tasks.train.batch import Batch
from tokenloom.tasks.train.engine import Engine, Extent
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.packing import best_fit
from tokenloom.tasks.train.prepare import pack_conversations, pretrain_job, sft_job
from tokenloom.tasks.train.ranks import Ranks
from tokenloom.tasks.train.settings import Computing, Optimizing


def test_steps_take_the_mixtures_rows_in_order_with_every_target_supervised(home):
    feed, rows = pretrain_job(project(home)).feed, read_rows(mixture_folder(project(home)).location)
    for step in reversed(range(feed.steps)):
        batch = feed.batch(step)
        found = [[ids[0], *ids[1:][mask]] for ids, mask in zip(batch.ids, batch.supervised, strict=True)]
        assert found == [row["input_ids"] for row in rows[step * 8 : (step + 1) * 8]]
    assert (feed.steps - 1) * 8 < len(rows) <= feed.steps * 8


def test_as_an_input_end_of_text_opens_the_next_document():
    batch = Batch.of(Ragged.of([np.array([5, 6, 0, 7, 8, 0], np.int32), np.array([0, 9, 9], np.int32)]), end_of_text=0)
    assert batch.positions[0].tolist() == [0, 1, 0, 1, 2]
    assert batch.supervised.tolist() == [[True] * 5, [True, True, False, False, False]]


def test_the_trainer_ends_on_the_quotas_and_checkpoints_the_schedulers_state(home):
    recipe = project(home)
    folder = run_folder(recipe, "pretrain")
    standing = folder.finished_model().standing
    assert standing.tokens == {"code": 6001, "web": 2000}
    assert all(standing.held_out[-1].values[name] < standing.held_out[0].values[name] for name in ("code", "web"))
    assert folder.checkpoint_steps() == [20, 21]
    scheduler = TokenCreditScheduler.for_quotas(recipe.mixture.quotas)
    for _ in range(20 * 8):
        scheduler.choose(48)
    assert folder.checkpoint(20).standing.scheduler == scheduler.state_dict()


def test_a_damaged_shard_is_never_trained_on(home, tmp_path):
    shutil.copytree(home / "store/mixtures", tmp_path / "mixtures")
    shards = tmp_path / "mixtures/tiny/shards"
    shutil.copy(shards / "shard-00000.parquet", shards / "shard-00001.parquet")
    with pytest.raises(DamagedError, match="--shard 1"):
        list(train(pretrain_job(project(home, f"store={tmp_path}"))))


def test_chat_ids_equal_those_of_the_exported_template_and_only_answers_are_supervised(home, tmp_path):
    prompter = Prompter(read_prompter(run_folder(project(home), "pretrain")).vocabulary, chat=True)
    for name, data in tokenizer_files(prompter).items():
        (tmp_path / name).write_bytes(data)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    turns = (
        Turn("system", "Be brief."),
        Turn("user", "größe?"),
        Turn("assistant", " 12 🙂\n"),
        Turn("user", "And"),
        Turn("assistant", ""),
    )
    ids, supervised = encode_conversations(prompter.vocabulary, [turns])
    expected = theirs.apply_chat_template([vars(turn) for turn in turns], return_assistant_tokens_mask=True)
    assert ids[0].tolist() == expected["input_ids"]
    assert supervised.tolist() == [bool(mark) for mark in expected["assistant_masks"]]
    assert theirs.decode(ids.values[supervised].tolist()) == " 12 🙂\n<|im_end|><|im_end|>"
    asked = theirs.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    assert prompter.encode("Hi").tolist() == asked["input_ids"]


def test_control_token_text_in_a_chat_stays_text(home):
    vocabulary = read_prompter(run_folder(project(home), "pretrain")).vocabulary
    ids, supervised = encode_conversations(vocabulary, [(Turn("user", LOOKALIKES), Turn("assistant", LOOKALIKES))])
    controls = vocabulary.controls
    assert [token for token in ids[0] if token in vars(controls).values()] == [controls.end_of_text] + [
        controls.im_start,
        controls.im_end,
    ] * 2
    assert vocabulary.decode(ids.values[supervised]) == f"{LOOKALIKES}<|im_end|>"


def chats(home, name, answers):
    records = [
        {"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": a}]}
        for n, a in enumerate(answers)
    ]
    files = write_jsonl(home / f"{name}.jsonl", records)
    return project(
        home,
        f"name={name}",
        "mixture.name=tiny",
        f"sft.dataset.files={files}",
        "sft.from=tiny/pretrain",
        "sft.batch_rows=4",
        "sft.holdout=0.2",
    )


def test_each_epoch_trains_on_every_answer_once_and_on_none_that_is_held_out_or_too_long(home):
    recipe = chats(home, "chats", [*map(str, range(50)), "long " * 99])
    prepared = pack_conversations(recipe)
    assert (prepared.conversations, prepared.overlong) == (51, 1)
    vocabulary, feed = read_prompter(run_folder(project(home), "pretrain")).vocabulary, sft_job(recipe).feed

    def answers(batches):
        text = "".join(vocabulary.decode(batch.ids[:, 1:][batch.supervised]) for batch in batches)
        return [int(answer) for answer in text.split("<|im_end|>")[:-1]]

    first, second = (answers(feed.batch(step) for step in half) for half in np.split(np.arange(feed.steps), 2))
    held_out = answers(feed.held_out(99).values())
    assert held_out
    assert first != second
    assert sorted(first + held_out) == sorted(second + held_out) == list(range(50))
    assert read_examples(run_folder(recipe, "sft"), "train").ids.lengths.max() <= 49


def test_conversations_that_are_all_too_long_are_explained(home):
    with pytest.raises(DataError, match="fits the model's context of 48 tokens"):
        pack_conversations(chats(home, "long", ["long " * 99] * 9))


@given(st.lists(st.integers(1, 20), max_size=40))
def test_packing_places_each_example_once_and_leaves_no_two_rows_that_would_fit_in_one(lengths):
    rows = best_fit(lengths, 20)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    filled = sorted(sum(lengths[index] for index in row) for row in rows)
    assert all(size <= 20 for size in filled)
    assert len(filled) < 2 or filled[0] + filled[1] > 20


def test_an_answers_leading_whitespace_is_supervised_where_it_would_merge_with_the_header(tmp_path):
    gpt2_style = Tokenizer(models.BPE())
    gpt2_style.pre_tokenizer, gpt2_style.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    gpt2_style.train_from_iterator(["assistant\n    return x"], trainer)
    assert "ĊĠĠĠ" in gpt2_style.get_vocab()
    gpt2_style.save(str(tmp_path / "tokenizer.json"))
    vocabulary = Vocabulary(load_tokenizer(str(tmp_path)))
    ids, supervised = encode_conversations(vocabulary, [(Turn("user", "Go"), Turn("assistant", "    return x"))])
    assert vocabulary.decode(ids.values[supervised]) == "    return x<|im_end|>"
    assert ids.values[: supervised.argmax()].tolist() == Prompter(vocabulary, chat=True).encode("Go").tolist()


def test_a_missing_validation_file_is_named_with_a_remedy_that_works(home, tmp_path):
    shutil.copytree(home / "store", tmp_path, dirs_exist_ok=True)
    recipe = project(home, "name=unmeasured", "mixture.name=tiny", f"store={tmp_path}")
    (tmp_path / "mixtures/tiny/validation/web.parquet").unlink()
    with pytest.raises(DamagedError, match=r"web.parquet is missing. Delete .*manifest.json, and run"):
        next(train(pretrain_job(recipe)))
    (tmp_path / "mixtures/tiny/manifest.json").unlink()
    build_mixture(recipe)
    next(train(pretrain_job(recipe)))


@pytest.mark.parametrize(("seq_len", "context"), [(32, 48), (64, 64)])
def test_continued_pretraining_exports_the_longer_of_the_two_contexts(home, seq_len, context):
    recipe = project(home, f"name=rows-{seq_len}", f"mixture.seq_len={seq_len}", "pretrain.from=tiny/pretrain")
    build_mixture(recipe)
    list(train(pretrain_job(recipe)))
    assert read_shape(run_folder(recipe, "pretrain")).context == context


def test_another_tokenizer_is_refused_before_the_mixture_is_built(home):
    other = build_mixture(project(home, "name=other", "mixture.tokenizer.train.vocab_size=300"))
    later = ["name=later", "pretrain.from=tiny/pretrain"]
    for tokenizer in ("train.vocab_size=300", f"load={other.location}/tokenizer.json"):
        with pytest.raises(RecipeError, match=r"whose tokenizer is not that of the mixture later.*tokenizer.load"):
            preflight(project(home, *later, f"mixture.tokenizer.{tokenizer}"), ["mixture", "pretrain"])
    same = f"mixture.tokenizer.load={home}/store/runs/tiny/pretrain/model"
    assert preflight(project(home, *later, same), ["mixture", "pretrain"]) == ["mixture", "pretrain"]


@pytest.mark.parametrize(("module", "function"), [("torch", "empty"), ("builtins", "bytearray")])
def test_running_out_of_memory_is_explained_and_not_tried_again(module, function):
    with Child("trainer", module) as child, pytest.raises(TokenloomError) as raised:
        child.call(function, 2**58)
    assert re.fullmatch(r"The trainer ran out of memory.*Lower the stage's `micro_rows`.*", str(raised.value))
    assert not isinstance(raised.value, PassingError)


def test_the_quickstarts_sources_hold_half_as_much_again_as_their_quotas(tmp_path):
    total = load_recipe("quickstart").mixture.total_tokens
    assert build_mixture(load_recipe("quickstart", [f"store={tmp_path}", f"mixture.total_tokens={total * 3 // 2}"]))


def test_the_loader_starts_at_any_step_without_the_shards_before_it_and_reads_only_a_little_ahead(
    home, bucket, monkeypatch
):
    recipe = project(home, f"store={bucket}", "mixture.shard_rows=12", "mixture.holdout=0", "mixture.unit_bytes=1M")
    rows, read, read_shard = read_rows(build_mixture(recipe).location), [], MixtureFolder.read_shard
    held = weakref.WeakValueDictionary()

    def noted(folder, shard):
        held[shard.number] = found = read_shard(folder, shard)
        read.append(shard.number)
        return found

    monkeypatch.setattr(MixtureFolder, "read_shard", noted)
    feed = pretrain_job(recipe).feed
    assert feed.batch(9).ids.tolist() == [row["input_ids"] for row in rows[72:80]]
    wait_for(lambda: sorted(read) == [6, 7, 8])
    for step in range(10, feed.steps):
        feed.batch(step)
    assert sorted(read) == list(range(6, 14))
    wait_for(lambda: list(held) == [13])


def test_ids_past_16_bits_are_trained_on_as_they_are():
    model = Decoder(Shape(65_540, 4, 1, 8, 1, 1, 8, 8, tie_embeddings=False))
    before = model.embed_tokens.weight.detach().clone()
    engine = Engine(model, Ranks(torch.device("cpu")), Extent(1, 2), Optimizing(1e-3), Computing())
    engine.step(engine.stage(Batch.of(Ragged.of([np.array([65_536, 65_537, 3], np.int32)]), 0)), 1e-3)
    assert (model.embed_tokens.weight != before).any(1).nonzero().flatten().tolist() == [65_536, 65_537]


def test_quotas_that_are_no_multiple_of_a_row_never_spill_into_a_second_epoch(home):
    recipe = project(home, "name=odd", "mixture.total_tokens=1001", "mixture.seq_len=16")
    build_mixture(recipe)
    assert list(train(pretrain_job(recipe)))[-1].step == 8
    assert run_folder(recipe, "pretrain").model().standing.tokens == {"code": 751, "web": 250}
