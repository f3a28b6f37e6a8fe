"""`export --gguf`, against llama.cpp itself."""

import json
import re
import resource
import subprocess

import gguf
import pytest
import torch
from families import ANSWER, BEGIN, DEEPSEEK_FIM, FAMILIES, build
from huggingface_hub import try_to_load_from_cache
from llama_server import AWKWARD, assert_runs_alike
from pretrained import LLAMA3, byte_level_tokenizer, llama2_tokenizer, published
from support import build_mixture, cli, command, project, snapshot
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.services.llama import llama_server
from tokenloom.configs.evaluate import EvaluateBlock
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.data.tokenizer import SPECIAL_TOKEN_NAMES
from tokenloom.tasks.evaluate.prompts import PromptBuilder
from tokenloom.tasks.export.gguf import export_gguf
from tokenloom.tasks.mixture.tokenizer import SPLIT_PATTERN
from tokenloom.tasks.model.sampler import DecoderSampler
from tokenloom.tasks.model.samples import Request, Sampling
from tokenloom.tasks.model.sources import Pretrained
from tokenloom.tasks.model.weights import read_decoder
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.prepare import pretrain_job
from tokenloom.tasks.train.tokenizer_files import start_prompter

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS = [names[0] for names in SPECIAL_TOKEN_NAMES.values()]
LINEAR = {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}


def llama3():
    pattern = SPLIT_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
    return byte_level_tokenizer([*OURS, "<|begin_of_text|>"], pattern, "<|begin_of_text|>", ignore_merges=True)


def llama2():
    (tokenizer := llama2_tokenizer("prepend")).add_special_tokens(OURS[1:])
    return tokenizer


def recipe_of(model):
    (path := model / "recipe.yaml").write_text(f"name: m\nmodel: {{load: {model}}}\nsft: {{dataset: {{files: a}}}}")
    return path, "--stage=loaded"


@pytest.mark.server
@pytest.mark.parametrize(
    ("family", "tokenizer", "changes"),
    [
        ("qwen2", lambda: byte_level_tokenizer(OURS, plain=["3.14"]), {"tie_word_embeddings": True}),
        ("qwen3", lambda: byte_level_tokenizer(OURS, None), {"head_dim": 16}),
        ("llama", llama3, {"rope_parameters": LLAMA3}),
        ("llama", llama2, {"rope_parameters": LINEAR}),
    ],
    ids=["qwen2", "qwen3", "llama3", "llama2"],
)
def test_a_loaded_model_runs_alike_in_llama_cpp(tmp_path, family, tokenizer, changes):
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    model = published(tmp_path, family, tokenizer(), config, max_position_embeddings=512, eos_token_id=None, **changes)
    output = cli("export", *recipe_of(model), "--gguf", tmp_path / "out/m.gguf")
    # `transformers` gives the tokenizer of every Qwen2 a normalizer.
    assert output.count("Warning") == output.count("NFC") == (family == "qwen2")
    assert_runs_alike(tmp_path / "out/m.gguf", model, "Page 12. the quick")


@pytest.mark.server
def test_a_continued_smollm2_runs_alike_in_llama_cpp(tmp_path):
    if not isinstance(try_to_load_from_cache(SMOLLM2, "model.safetensors"), str):
        pytest.skip(f"needs the model: hf download {SMOLLM2}")
    given = [f"model.load={SMOLLM2}", f"mixture.tokenizer.load={SMOLLM2}", "pretrain.stop_after_tokens=1"]
    given += ["pretrain={learning_rate: 1e-5, batch_rows: 1, eval_rows: 1}", "mixture.total_tokens=2000"]
    build_mixture(recipe := project(tmp_path, *given))
    list(train(pretrain_job(recipe)))
    cli("export", "recipe.yaml", *(f"--set={each}" for each in given), "--gguf", "m.gguf", cwd=tmp_path)
    assert_runs_alike(
        tmp_path / "m.gguf", f"{train_folder(recipe, 'pretrain').location}/model", "Add 2 and 3.", AWKWARD
    )


@pytest.mark.server
def test_a_new_default_model_writes_the_same_greedy_text_here_in_transformers_and_in_llama_cpp(tmp_path):
    given = ["model={layers: 2, width: 64, heads: 4}", "mixture.seq_len=128", "model.kv_heads=2"]
    build_mixture(recipe := project(tmp_path, *given, "pretrain.batch_rows=null", "pretrain.learning_rate=null"))
    list(train(pretrain_job(recipe)))
    folder, prompt = train_folder(recipe, "pretrain"), "def f7(x):\n    return"
    assert_runs_alike(exported(folder, tmp_path), model := f"{folder.location}/model", prompt)
    theirs, ids = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)(prompt).input_ids
    expected = theirs.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=12)[0, len(ids) :].tolist()
    ((ours,),) = DecoderSampler(read_decoder(folder)).sample([Request(tuple(ids), (0,))], Sampling(12, 0.0, ()))
    assert list(ours.ids) == expected and len(set(expected)) > 3 and not theirs.config.tie_word_embeddings


def exported(source, folder):
    export_gguf(source, start_prompter(source), "m", folder / "m.gguf")
    return folder / "m.gguf"


@pytest.mark.server
def test_llama_cpp_infills_a_loaded_deepseek_with_its_own_tokens_and_no_others(tmp_path):
    theirs = AutoTokenizer.from_pretrained(model := build(tmp_path / "model", "DeepSeek-Coder"))
    with llama_server(exported(Pretrained(str(model)), tmp_path)) as ask:
        for text in AWKWARD:
            assert ask("/tokenize", content=text, add_special=True)["tokens"] == theirs(text)["input_ids"]
        filled = ask("/infill", input_prefix="a = ", input_suffix="\n", temperature=0, n_predict=20)
    assert (filled["prompt"], filled["content"]) == (BEGIN + "{}a = {}\n{}".format(*DEEPSEEK_FIM), ANSWER)


@pytest.mark.server
def test_llama_cpps_infill_prompt_has_the_form_of_a_repository_in_pretraining(tmp_path):
    build_mixture(recipe := project(tmp_path, "pretrain.stop_after_tokens=1"))
    list(train(pretrain_job(recipe)))
    context = [{"filename": "a.py", "text": "x = 1\n"}]
    with llama_server(exported(train_folder(recipe, "pretrain"), tmp_path), "-b", 32) as ask:
        prompt = ask("/infill", input_prefix="y = ", input_suffix="\n", input_extra=context, n_predict=0)["prompt"]
    assert prompt.endswith("x = 1\n<|file_sep|>filename\n<|fim_prefix|>y = <|fim_suffix|>\n<|fim_middle|>")


@pytest.mark.server
def test_llama_cpps_infill_gets_the_prompt_that_evaluate_scores(tmp_path):
    build_mixture(recipe := project(tmp_path, "mixture.seq_len=128", "pretrain.stop_after_tokens=1"))
    list(train(pretrain_job(recipe)))
    ours, deepseek = train_folder(recipe, "pretrain"), Pretrained(str(build(tmp_path / "model", "DeepSeek-Coder")))
    for number, source in enumerate([ours, deepseek]):
        (folder := tmp_path / str(number)).mkdir()
        with llama_server(exported(source, folder), "-b", 64) as ask:
            filled = ask("/infill", input_prefix="def f(x):\n    ", input_suffix="\nf(1)\n", n_predict=0)
        builder = PromptBuilder.of(source, EvaluateBlock())
        ids = builder.infill_ids("def f(x):\n    ", "\nf(1)\n", 100)
        assert (filled["prompt"], filled["tokens_evaluated"]) == (builder.vocabulary.decode(ids), len(ids))


@pytest.mark.server
def test_a_model_that_takes_the_suffix_first_is_served_so_by_the_printed_command_and_by_ollama(tmp_path):
    given = ["mixture.seq_len=128", "pretrain.stop_after_tokens=1", "mixture.tokenizer.fim_order=spm"]
    build_mixture(recipe := project(tmp_path, *given))
    list(train(pretrain_job(recipe)))
    output = cli("export", "recipe.yaml", *(f"--set={each}" for each in given), "--gguf", "m.gguf", cwd=tmp_path)
    file, *options = re.findall("llama-server -m (.*)", output)[0].split()
    with llama_server(file, *options, "-b", 64) as ask:
        filled = ask("/infill", input_prefix="y = ", input_suffix="\nf(y)\n", n_predict=0)
    builder = PromptBuilder.of(train_folder(recipe, "pretrain"), EvaluateBlock())
    assert filled["prompt"] == builder.vocabulary.decode(builder.infill_ids("y = ", "\nf(y)\n", 100))
    gap = "<|fim_suffix|>%s<|fim_prefix|>%s<|fim_middle|>"
    assert filled["prompt"].endswith(gap % ("\nf(y)\n", "y = "))
    assert gap % ("{{ .Suffix }}", "{{ .Prompt }}") in (tmp_path / "m.Modelfile").read_text()


def test_a_models_stop_ids_sampling_and_template_reach_the_file_and_its_modelfile(tmp_path):
    fields = gguf.GGUFReader(exported(Pretrained(str(build(tmp_path / "model", "Llama 3"))), tmp_path)).fields
    tokens = fields["tokenizer.ggml.tokens"].contents()
    stops = {tokens[fields[f"tokenizer.ggml.{each}_token_id"].contents()] for each in ("eos", "eot", "eom")}
    assert stops == set(FAMILIES["Llama 3"].stops)
    assert [fields[f"general.sampling.{key}"].contents() for key in ("temp", "top_k", "top_p")] == [0.5, 20, 0.75]
    text, header = (tmp_path / "m.Modelfile").read_text(), "<|start_header_id|>%s<|end_header_id|>\n\n"
    assert text.startswith(f'FROM "./m.gguf"\nTEMPLATE """{{{{ if .System }}}}{header % "system"}{{{{ .System }}}}')
    assert f"{{{{ if $last }}}}<|eot_id|>{header % 'assistant'}" in text and "begin_of_text" not in text
    assert {"PARAMETER temperature 0.5", *(f'PARAMETER stop "{each}"' for each in stops)} <= set(text.splitlines())


def test_what_gguf_cannot_express_is_refused_by_name(tmp_path):
    model = published(tmp_path, "llama", byte_level_tokenizer(OURS, r"\w+|\W"))
    output = cli("export", *recipe_of(model), "--gguf", tmp_path / "out/m.gguf", status=2)
    assert "GGUF cannot express a tokenizer with the pre-tokenizer" in output and json.dumps(r"\w+|\W") in output
    assert not (tmp_path / "out").exists()


def test_a_file_that_no_export_wrote_is_not_replaced(tmp_path):
    model = published(tmp_path, "llama", byte_level_tokenizer(OURS))
    before = (weights := model / "model.safetensors").read_bytes()
    assert f"{weights} exists" in cli("export", *recipe_of(model), "--gguf", weights, status=2)
    assert weights.read_bytes() == before


@pytest.mark.slow
def test_an_export_that_runs_out_of_room_leaves_the_old_file_and_no_other(tmp_path):
    arguments = recipe_of(published(tmp_path, "llama", byte_level_tokenizer(OURS)))
    cli("export", *arguments, "--gguf", (out := tmp_path / "out") / "m.gguf")
    before = snapshot(out)
    done = subprocess.run(
        command("export", *arguments, "--gguf", out / "m.gguf"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 1 and f"The export to {out} failed" in done.stderr
    assert snapshot(out) == before
