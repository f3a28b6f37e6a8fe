"""Models from outside, against `transformers`."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from pretrained import LLAMA3, byte_level_tokenizer, published, saved
from support import build_mixture, project, write_jsonl
from tokenizers import Tokenizer

from tokenloom import RecipeError, load_recipe
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.model.sources import Pretrained
from tokenloom.tasks.model.weights import read_decoder
from tokenloom.tasks.stages.checks import preflight
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.train.loading import load_model
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.prepare import pretrain_job, train_setup
from tokenloom.tasks.train.start import StageModel
from tokenloom.tasks.train.tokenizer_files import read_prompter

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIM_PARTS = ("prefix", "suffix", "middle")


@torch.no_grad()
def assert_same_logits(source, folder, ids):
    ours, ids = read_decoder(source), torch.tensor([ids])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    found = ours.logits(ours(ids, torch.arange(ids.size(1))[None]))
    torch.testing.assert_close(found, theirs(ids).logits, atol=5e-4, rtol=1e-4)
    assert ours.config.parameters == theirs.num_parameters()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {}),
        ("qwen2", {"tie_word_embeddings": True, "shard": "30KB"}),
        ("qwen3", {"head_dim": 16}),
        ("llama", {"rope_parameters": LLAMA3}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}}),
    ],
)
def test_a_loaded_model_gives_the_logits_of_transformers(tmp_path, family, changes):
    assert_same_logits(Pretrained(str(saved(tmp_path, family, **changes))), tmp_path, list(range(0, 400, 7)))


@pytest.mark.slow
def test_a_sampler_and_its_model_do_without_the_compiler(tmp_path):
    script = f"""
import sys, tokenloom.tasks.model.sampler
from tokenloom.tasks.model import sources, weights
weights.read_decoder(sources.Pretrained({str(saved(tmp_path, "llama"))!r}))
print(*sys.modules)
"""
    assert "torch._dynamo" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()


@pytest.mark.slow
def test_smollm2_loads_by_its_id_and_gives_the_logits_of_transformers():
    if not isinstance(try_to_load_from_cache(SMOLLM2, "model.safetensors"), str):
        pytest.skip(f"needs the model: hf download {SMOLLM2}")
    source = Pretrained(SMOLLM2)
    ids = Tokenizer.from_file(str(source.folder / "tokenizer.json")).encode("def add(a, b):\n    return a + b\n").ids
    assert_same_logits(source, source.folder, ids)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return f"{build_mixture(project(tmp_path_factory.mktemp('tokenizer'))).location}/tokenizer.json"


def continuing(home, tokenizer, family="qwen3"):
    shutil.copy(tokenizer, saved(home / "model", family, head_dim=8))
    return project(home, f"model.load={home}/model", "mixture.tokenizer=null", "pretrain.stop_after_tokens=1000")


def test_pretraining_continues_a_loaded_model_in_its_own_tokens_and_exports_its_family(tmp_path, tokenizer):
    recipe = continuing(tmp_path, tokenizer)
    assert preflight(recipe, recipe.stages) == ["mixture", "pretrain"]
    build_mixture(recipe)
    stage_of(recipe, "pretrain").bind()
    list(train(pretrain_job(recipe)))
    folder, start = train_folder(recipe, "pretrain"), read_decoder(Pretrained(recipe.model.load))
    assert 0 < (read_decoder(folder).head - start.head).abs().max() < 0.02
    assert_same_logits(folder, f"{folder.location}/model", list(range(40)))
    assert read_decoder(folder).config.family == "qwen3"
    generation = transformers.GenerationConfig.from_pretrained(f"{folder.location}/model")
    assert (
        transformers.AutoTokenizer.from_pretrained(f"{folder.location}/model").eos_token_id in generation.eos_token_id
    )
    shutil.rmtree(tmp_path / "model")
    assert preflight(recipe, recipe.stages) == [], "a finished stage no longer needs its start"


def test_a_run_is_not_resumed_once_its_loaded_model_is_another(tmp_path, tokenizer):
    stage_of(recipe := continuing(tmp_path, tokenizer), "pretrain").bind()
    saved(tmp_path / "model", "llama")
    with pytest.raises(RecipeError, match=r"model.load: .* is not what this stage was made from"):
        stage_of(recipe, "pretrain").check_binding()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}, "architecture is GPT2LMHeadModel"),
        ({"use_sliding_window": True}, "has use_sliding_window: true"),
        ({"transformers_weights": "other.safetensors"}, "has transformers_weights"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, 'has rope_type: "yarn"'),
    ],
)
def test_an_unsupported_model_is_refused_by_name_before_any_work(tmp_path, tokenizer, changes, message):
    recipe, config = continuing(tmp_path, tokenizer), tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(RecipeError, match=f"model.load: .*{message}"):
        preflight(recipe, recipe.stages)


def test_loading_a_model_drops_an_inherited_shape():
    assert load_recipe("minicoder", [f"model.load={SMOLLM2}"]).model.load == SMOLLM2


def test_a_models_own_bos_opens_each_document_in_training_and_in_every_file_of_the_export(tmp_path):
    tokenizer = byte_level_tokenizer(["<|begin_of_text|>", "<|end_of_text|>"], bos="<|begin_of_text|>")
    bos, end = map(tokenizer.token_to_id, ("<|begin_of_text|>", "<|end_of_text|>"))
    model = published(tmp_path / "model", "llama", tokenizer)
    given = [f"model.load={model}", f"mixture.tokenizer.load={model}", "pretrain.stop_after_tokens=1"]
    build_mixture(recipe := project(tmp_path, *given, "sft.dataset.files=none.jsonl"))
    job = pretrain_job(recipe)
    for batch in (job.loader.batch(0), job.loader.held_out(8)["web"]):
        opens = batch.ids[:, :-1] == end
        assert opens.any() and (batch.inputs[opens] == bos).all() and bos not in batch.ids
    list(train(job))
    folder = f"{train_folder(recipe, 'pretrain').location}/model"
    theirs, loaded = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.LlamaForCausalLM.from_pretrained(folder),
    )
    assert theirs("x")["input_ids"][0] == theirs.bos_token_id == loaded.config.bos_token_id == bos
    assert (loaded.generation_config.bos_token_id, loaded.config.eos_token_id) == (bos, end)
    assert (
        read_prompter(train_folder(recipe, "pretrain")).encode("x")[0]
        == StageModel(recipe, "sft").prompter.encode("x")[0]
        == bos
    )


@pytest.mark.parametrize("changes", [{"tie_word_embeddings": True}, {"vocab_size": 341}], ids=["spare rows", "grown"])
def test_added_fim_tokens_start_from_their_names_unless_the_stage_started_without_that(tmp_path, changes):
    tokenizer = byte_level_tokenizer(["<|endoftext|>"])
    folder = published(tmp_path / "model", "llama", tokenizer, **changes)
    write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "Hi", "completion": "Yo"}])
    given = "mixture=null", "pretrain=null", f"model.load={folder}", f"sft.dataset.files={tmp_path}/chats.jsonl"
    new, old = (project(tmp_path, *given, f"name={name}") for name in ("new", "old"))
    stage_of(new, "sft").bind()
    train_folder(old, "sft").bind(replace(train_folder(new, "sft").binding(), fim_spellings={}))

    model = StageModel(new, "sft")
    before, after = (load_model(train_setup(StageModel(each, "sft")), 0) for each in (old, new))
    torch.testing.assert_close(
        before.state_dict(), read_decoder(model.start, model.config).state_dict(), rtol=0, atol=0
    )
    names = {model.prompter.vocabulary.entries[name]: name for name in map("<|fim_{}|>".format, FIM_PARTS)}
    for was, now in ((before.embed_tokens.weight, after.embed_tokens.weight), (before.head, after.head)):
        assert (was != now).any(1).nonzero().flatten().tolist() == sorted(names)
        for token, name in names.items():
            torch.testing.assert_close(now[token], was[tokenizer.encode(name).ids].mean(0))


def test_a_models_own_fim_tokens_keep_their_embeddings(tmp_path):
    folder = published(tmp_path / "model", "llama", byte_level_tokenizer(map("<fim_{}>".format, FIM_PARTS)))
    recipe = project(tmp_path, "mixture=null", "pretrain=null", f"model.load={folder}", "sft.dataset.files=none.jsonl")
    assert StageModel(recipe, "sft").fim_spellings == {}
