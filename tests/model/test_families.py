"""A model's folder means what `transformers` takes it to mean, when it is loaded and after each stage."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import sentencepiece
import torch
from families import ANSWER, END, FAMILIES, build
from pretrained import llama2_tokenizer, published, saved
from support import build_mixture, project, read_rows, repositories, stream_of, texts
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokenloom import RecipeError
from tokenloom.configs.evaluate import EvaluateBlock
from tokenloom.storage.runs import TrainState
from tokenloom.tasks.data.tokenizer import Vocabulary, texts_of
from tokenloom.tasks.evaluate.prompts import PromptBuilder
from tokenloom.tasks.mixture.tokenizer import load_tokenizer
from tokenloom.tasks.model import description
from tokenloom.tasks.model.sampler import DecoderSampler
from tokenloom.tasks.model.samples import Request, Sampling
from tokenloom.tasks.model.sources import Pretrained
from tokenloom.tasks.model.weights import dump_weights, read_decoder
from tokenloom.tasks.reports.cards import model_card
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.train.loading import load_model
from tokenloom.tasks.train.prepare import train_setup
from tokenloom.tasks.train.start import StageModel
from tokenloom.tasks.train.tokenizer_files import start_prompter

TEXTS = ["def größe(x):\r\n\treturn  12345  # isn't 中文 🙂\n    1", "  <think>x<pad>y<pad> </think>.", "<pad>Hi!"]
LATER_STAGES = "sft.dataset.files=none.jsonl", "rl.dataset.files=none.jsonl"


def assert_as_in_transformers(source, folder):
    """Returns the tokenizer and the generation config that `transformers` reads."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    builder = PromptBuilder.of(source, EvaluateBlock())
    prompter, sampler = builder.prompter, DecoderSampler(read_decoder(source))
    assert tokenizer.get_vocab().items() <= prompter.vocabulary.entries.items()
    for text in TEXTS:
        if prompter.chat:
            ids = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
            ours = prompter.encode(text).tolist()
        else:
            ids, ours = tokenizer(text), [*builder.first, *prompter.vocabulary.encode([text]).values.tolist()]
        assert ours == ids["input_ids"]
    whole = model.generate(torch.tensor([ours]), do_sample=False, max_new_tokens=20)[0].tolist()
    ((sample,),) = sampler.sample([Request(tuple(ours), (0,))], Sampling(20, 0, builder.stop_ids))
    assert sample.stopped and [*ours, *sample.ids] == whole
    assert (
        prompter.decode(ours, sample.ids) == tokenizer.decode(whole[:-1]).removeprefix(tokenizer.decode(ours)) == ANSWER
    )
    return tokenizer, model.generation_config


@pytest.mark.parametrize("name", FAMILIES)
def test_ids_greedy_text_and_stop_are_those_of_transformers_when_loaded_and_after_each_stage(tmp_path, name):
    family, folder = FAMILIES[name], build(tmp_path / "model", name)
    original, generation = assert_as_in_transformers(Pretrained(str(folder)), folder)
    assert PromptBuilder.of(Pretrained(str(folder)), EvaluateBlock()).can_infill == bool(family.fim)
    recipe = project(tmp_path, f"model.load={folder}", "mixture.tokenizer=null", *LATER_STAGES)
    for stage in ("pretrain", "sft", "rl"):
        model = StageModel(recipe, stage, lambda recipe: Vocabulary(load_tokenizer(recipe.mixture.tokenizer.load)))
        setup, names = train_setup(model), model.prompter.vocabulary.names
        setup.folder.write_model(TrainState(), setup.files | {"model.safetensors": dump_weights(load_model(setup, 0))})
        tokenizer, kept = assert_as_in_transformers(setup.folder, f"{setup.folder.location}/model")
        assert original.get_vocab().items() <= tokenizer.get_vocab().items()
        assert tokenizer(TEXTS, add_special_tokens=False) == original(TEXTS, add_special_tokens=False)
        assert set(generation.eos_token_id) <= set(kept.eos_token_id)
        assert family.sampling.items() <= kept.to_diff_dict().items()
        assert original.chat_template in (None, tokenizer.chat_template)
        assert names["end_of_text"] == family.end_of_text
        assert family.fim in ([], [names[f"fim_{part}"] for part in ("prefix", "suffix", "middle")])


def test_a_mixture_in_code_llamas_tokens_puts_no_space_into_a_file_that_is_cut_for_infilling(tmp_path):
    folder = build(tmp_path / "model", "Code Llama")
    mixture = build_mixture(project(tmp_path, f"mixture.tokenizer.load={folder}", "mixture.sources.code.fim_rate=1"))
    vocabulary = Vocabulary(mixture.store.read(mixture.tokenizer_key))
    ids = np.array(stream_of(read_rows(mixture.location), "code"))
    documents = np.split(ids, np.flatnonzero(ids == vocabulary.special_tokens.end_of_text) + 1)[1:-1]
    found = {text for each in documents for text in texts_of(each, vocabulary)}
    assert vocabulary.entries["▁<MID>"] in ids
    assert len(found) > 3 and found <= {text for files in repositories().values() for text in files.values()}


LOADED = ("model.load=FOLDER", "mixture.tokenizer=null")


@pytest.mark.parametrize(
    ("name", "given", "order"),
    [
        ("SmolLM2", LOADED, "spm"),
        ("Llama 3", LOADED, "spm"),
        ("DeepSeek-Coder", LOADED, "psm"),
        ("SmolLM2", (*LOADED, "mixture.tokenizer.fim_order=psm"), "psm"),
        ("SmolLM2", ("mixture.tokenizer.load=FOLDER",), "psm"),
        ("SmolLM2", ("mixture.tokenizer.fim_order=spm",), "spm"),
    ],
)
def test_a_loaded_model_that_lacks_fim_learns_it_suffix_first_and_is_always_asked_so(tmp_path, name, given, order):
    folder = build(tmp_path / "model", name)
    recipe = project(tmp_path, *(each.replace("FOLDER", str(folder)) for each in given), *LATER_STAGES)
    mixture = build_mixture(recipe)
    vocabulary = Vocabulary(mixture.store.read(mixture.tokenizer_key))
    special = vocabulary.special_tokens
    roles = {special.fim_prefix: "p", special.fim_suffix: "s", special.fim_middle: "m"}

    def order_in(ids):
        return "".join(roles.get(each, "") for each in ids)

    ids = np.array(stream_of(read_rows(mixture.location), "code"))
    assert order_in(ids.tolist()).startswith(order * 10)
    documents = np.split(ids, np.flatnonzero(ids == special.end_of_text) + 1)[1:-1]
    found = {text for each in documents for text in texts_of(each, vocabulary)}
    assert len(found) > 3 and found <= {text for files in repositories().values() for text in files.values()}
    for stage in ("pretrain", "sft"):
        setup = train_setup(StageModel(recipe, stage))
        files = setup.files | {"model.safetensors": dump_weights(load_model(setup, 0))}
        setup.folder.write_model(TrainState(), files, model_card)
        assert ("--spm-infill" in Path(setup.folder.location, "model/README.md").read_text()) == (order == "spm")
        for source in (setup.folder, Pretrained(f"{setup.folder.location}/model")):
            assert order_in(PromptBuilder.of(source, EvaluateBlock()).infill_ids("a", "b", 100)) == order


def test_a_text_that_was_encoded_after_a_special_token_comes_back_whole(tmp_path):
    for form in ("prepend", "metaspace"):
        llama2_tokenizer(form).save(str(file := tmp_path / f"{form}.json"))
        vocabulary = Vocabulary(load_tokenizer(str(file)))
        for text in ("x", "    x"):
            ids = vocabulary.encode([text], opening=[]).values.tolist()
            assert vocabulary.text_after(vocabulary.special_tokens.fim_middle, ids) == text


def test_a_folder_with_only_a_sentencepiece_model_is_read(tmp_path):
    options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 340, "minloglevel": 2, "num_threads": 1}
    prefix = saved(tmp_path, "llama") / "tokenizer"
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts()), model_prefix=prefix, **options)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    ours = start_prompter(Pretrained(str(tmp_path))).encode(TEXTS[0])
    assert ours.tolist() == AutoTokenizer.from_pretrained(tmp_path)(TEXTS[0])["input_ids"]


def test_a_started_stage_does_not_ask_transformers_again(tmp_path, monkeypatch):
    folder = build(tmp_path / "model", "Qwen3")
    stage_of(recipe := project(tmp_path, f"model.load={folder}", "mixture.tokenizer=null"), "pretrain").bind()
    monkeypatch.setattr(description, "_describe", None)
    assert StageModel(recipe, "pretrain").prompter.sampling == FAMILIES["Qwen3"].sampling


@pytest.mark.slow
def test_a_folder_is_described_without_importing_transformers_or_torch(tmp_path):
    script = f"""
import sys
from tokenloom.tasks.mixture.tokenizer import load_tokenizer
sys.stdout.buffer.write(load_tokenizer({str(build(tmp_path, "Llama 3"))!r}))
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert (done.stdout, done.stderr) == (load_tokenizer(str(tmp_path)), b"")


def test_a_stage_of_edition_1_keeps_the_tokens_that_it_started_with(tmp_path):
    new = Pretrained(str(build(tmp_path / "deepseek", "DeepSeek-Coder")))
    old = start_prompter(replace(new, edition=1)).vocabulary
    assert (old.names["end_of_text"], old.names["fim_prefix"]) == ("<|endoftext|>", "<|fim_prefix|>")
    assert old.special_tokens.end_of_text == new.describe().size > old.entries[END]
    published(tmp_path / "llama", "llama", llama2_tokenizer("prepend"), {"legacy": False})
    assert start_prompter(Pretrained(str(tmp_path / "llama"), edition=1)).vocabulary.prepends == "first"


@pytest.mark.parametrize("head", ["trained", "repeated", "alone"])
def test_a_tied_model_with_an_output_layer_in_its_file_is_read_as_transformers_reads_it(tmp_path, head):
    file = saved(tmp_path, "llama", tie_word_embeddings=True) / "model.safetensors"
    weights = {name: each.bfloat16() for name, each in safetensors.torch.load(file.read_bytes()).items()}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"] * (2 if head == "trained" else 1)
    if head == "alone":
        del weights["model.embed_tokens.weight"]
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    ours, theirs = read_decoder(Pretrained(str(tmp_path))), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(ours.head, theirs.lm_head.weight) and ours.config.parameters == theirs.num_parameters()
    assert read_decoder(Pretrained(str(tmp_path), edition=1)).config.tie_embeddings


def test_only_the_shards_that_the_index_names_are_read(tmp_path):
    source = Pretrained(str(saved(tmp_path / "new", "llama", "60KB")))
    before, digest = read_decoder(source).state_dict(), source.digest()
    for stale in saved(tmp_path / "old", "llama", "20KB", std=0.5).glob("*.safetensors"):
        shutil.copy(stale, source.folder)
    torch.testing.assert_close(read_decoder(source).state_dict(), before, atol=0, rtol=0)
    assert source.digest() == digest
    lost = min(json.loads((source.folder / "model.safetensors.index.json").read_text())["weight_map"].values())
    (source.folder / lost).unlink()
    with pytest.raises(RecipeError, match=f"has no {lost}"):
        source.digest()


@pytest.mark.parametrize("name", ["tokenizer_config.json", "generation_config.json", "tokenizer.json"])
def test_a_file_that_transformers_cannot_read_is_refused(tmp_path, name):
    (build(tmp_path, "Qwen3") / name).write_text("{")
    with pytest.raises(RecipeError, match="`transformers` cannot read its files"):
        start_prompter(Pretrained(str(tmp_path)))
