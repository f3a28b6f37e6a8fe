"""What is asked of a model, and what is made of its samples."""

import json
import math
from dataclasses import replace
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from evaluating import HUMANEVAL, MBPP, Inline, evaluate, results, scores
from huggingface_hub import try_to_load_from_cache
from support import project, repositories, texts, write_jsonl
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from tokenloom import load_recipe
from tokenloom.configs.evaluate import EvaluateBlock
from tokenloom.storage.evaluations import evaluation_folder
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.common.workers import WorkerInfo
from tokenloom.tasks.data.chat import Prompter
from tokenloom.tasks.data.problem_sets import read_sets
from tokenloom.tasks.data.tokenizer import SPECIAL_TOKEN_NAMES, Vocabulary
from tokenloom.tasks.evaluate.inputs import held_out_texts
from tokenloom.tasks.evaluate.prompts import HUMANEVAL_STOPS, PromptBuilder
from tokenloom.tasks.evaluate.worker import Worker
from tokenloom.tasks.mixture.tokenizer import SPLIT_PATTERN
from tokenloom.tasks.model.sampler import DecoderSampler
from tokenloom.tasks.model.samples import Request, Sample, Sampling
from tokenloom.tasks.model.sources import read_model_config
from tokenloom.tasks.stages.resolve import resolve

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def builder_of(split, chat=False, **settings):
    """With a tokenizer that has merged all that its way of splitting allows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = split, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=[names[0] for names in SPECIAL_TOKEN_NAMES.values()],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(['def f(x):\n    """a"""\n    """\n    return y\n'] * 3, trainer)
    return PromptBuilder(Prompter(Vocabulary(tokenizer.to_str().encode()), chat), EvaluateBlock(**settings), (0,))


def gpt2():
    return pre_tokenizers.ByteLevel(add_prefix_space=False)


def qwen():
    split = pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def prompt_of(prompts, problem):
    return prompts.prompter.vocabulary.decode(next(prompts.prompts(problem)).ids).removeprefix("<|endoftext|>")


@pytest.fixture(scope="module")
def sets(pretrained):
    return {name: each.problems for name, each in read_sets(project(pretrained).evaluate).items()}


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize("layout", [HUMANEVAL[0], MBPP[0], {"question": "Two?", "answer": 2}])
def test_a_system_prompt_opens_the_prompt_of_every_layout(tmp_path, layout, chat):
    files = str(write_jsonl(tmp_path / "a.jsonl", [layout, layout | {"task_id": "told", "system": "Be brief."}]))
    problems = read_sets(EvaluateBlock(sets={"a": {"files": files}}))["a"].problems
    bare, told = (prompt_of(builder_of(gpt2(), chat), problem) for problem in problems)
    assert told == ("<|im_start|>system\nBe brief.<|im_end|>\n" if chat else "Be brief.\n\n") + bare


@pytest.mark.parametrize(("split", "keeps"), [(gpt2, False), (qwen, True)])
def test_a_prompt_keeps_its_last_newline_only_where_a_token_ends_there(sets, split, keeps):
    prompts, problem, given = builder_of(split()), sets["functions"][0], HUMANEVAL[0]["prompt"]
    assert prompt_of(prompts, problem) == (given if keeps else given.strip())
    assert f"{'with' if keeps else 'without'} the last newline" in prompts.describe([problem])

    def ends_a_token(prompts):
        prompt, text = next(prompts.prompts(problem)).ids, prompt_of(prompts, problem).rstrip()
        return prompts.document(f"{text}\n    return y").ids[: len(prompt)] == prompt

    assert ends_a_token(prompts)
    assert not ends_a_token(builder_of(split(), last_newline="strip" if keeps else "keep"))


def test_mbpp_is_a_docstring_with_its_first_test_and_a_chat_answer_opens_in_a_fence(sets):
    plain, chat = builder_of(qwen()), builder_of(qwen(), chat=True)
    assert prompt_of(plain, sets["tasks"][0]) == '"""\na\nassert f()==1\n"""\n'
    assert prompt_of(chat, sets["tasks"][0]).endswith("a\nassert f()==1<|im_end|>\n<|im_start|>assistant\n```python\n")
    assert prompt_of(chat, sets["functions"][0]).endswith(f"assistant\n```python\n{HUMANEVAL[0]['prompt']}")


def test_each_line_that_is_not_blank_is_left_out_once(sets):
    prompts, problem = builder_of(qwen()), sets["functions"][0]
    gaps, opening = list(prompts.gaps(problem)), HUMANEVAL[0]["prompt"]
    assert [prompts.program(gap, problem.lines[gap.number]) for gap in gaps] == [opening + problem.solution] * 2
    assert prompts.prompter.vocabulary.decode(gaps[0].ids).endswith(
        f"<|fim_prefix|>{opening}<|fim_suffix|>\n    return y\n<|fim_middle|>"
    )


class Scripted(Inline):
    """A model that answers by a rule, so that the right scores are known."""

    def call(self, method, *arguments):
        if method != "sample":
            return super().call(method, *arguments)
        vocabulary = Vocabulary(self._arguments[2])

        def answer(prompt, number):
            if prompt.endswith("<|fim_middle|>"):
                return "    return y\nno" if "y = x" in prompt else "    y = 1\nno"
            if prompt.endswith('assert f()==1\n"""\n'):
                return "def f(): return 1\nassert 0"
            return ["    return 1\nprint(1/0)", "    return 9", "  ("][number % 3]

        return [
            [
                Sample(tuple(vocabulary.encode([text]).values.tolist()), (), (), 0, True)
                for text in (answer(vocabulary.decode(each.prompt), number) for number in range(len(each.seeds)))
            ]
            for each in arguments[0]
        ]


def test_samples_are_cut_at_the_stops_run_against_the_tests_and_counted(unscored):
    config = unscored / "store/runs/tiny/pretrain/model/config.json"
    folder = train_folder(
        recipe := project(unscored, "evaluate.micro_rows=99", "evaluate.last_newline=keep"), "pretrain"
    )
    longer = json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 100}).encode()
    folder.write_model(folder.model().standing, folder.read_model(*folder.model_files()) | {"config.json": longer})
    evaluate(recipe, Scripted)
    found = {name: value for name, value in scores(recipe).items() if "bits" not in name}
    assert found == pytest.approx(
        {
            "functions pass@1": 1 / 9,
            "functions pass@3": 1 / 3,
            "functions infilling pass@1": 3 / 6,
            "functions infilling exact match": 2 / 6,
            "tasks pass@1": 1 / 2,
            "tasks pass@3": 1 / 2,
        }
    )
    samples = results(recipe, "solve-functions").samples()
    assert [(each.completion, each.reason) for each in samples[:3]] == [
        ("    return 1", "passed"),
        ("    return 9", "wrong answer"),
        ("  (", "syntax error"),
    ]
    assert [each.finish for each in samples[6:]] == ["no room"] * 3
    assert "3 of 9 samples count as failed" in (unscored / "store/runs/tiny/evaluate/report.md").read_text()


def test_a_problems_samples_differ_and_none_outgrows_the_context(scored):
    recipe = project(scored)
    samples, prompts = (
        results(recipe, "solve-functions").samples(),
        PromptBuilder.of(train_folder(recipe, "pretrain"), recipe.evaluate),
    )
    assert len({tuple(each.ids) for each in samples[:3]}) == 3
    assert all(
        len(prompts.document(each.prompt.removeprefix("<|endoftext|>")).ids) + len(each.ids) <= 48
        for each in samples[:6]
    )


def test_held_out_texts_are_whole_files_and_pages_again_without_special_tokens(scored):
    found = held_out_texts(mixture_folder(project(scored)), 10**6)
    files = {content for repository in repositories().values() for content in repository.values()}
    assert found["code"] and set(found["code"]) <= files and max(map(len, found["code"])) > 60
    assert found["web"] and set(found["web"]) <= set(texts())


def bits_in_transformers(model, tokenizer, prompt, text):
    ids, start = tokenizer(prompt + text, return_tensors="pt")["input_ids"], len(tokenizer(prompt)["input_ids"])
    with torch.no_grad():
        losses = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none")
    return float(losses[start - 1 :].sum()) / math.log(2)


def loaded(home, model, *overrides):
    (home / "loaded.yaml").write_text(
        f"name: loaded\nmodel: {{load: {model}}}\nevaluate:\n  sets: {{functions: {{files: two.jsonl}}}}\n"
        "  max_new_tokens: 12\n  threads: 1\n  device: cpu\n  sandbox: {isolation: none, workers: 1}"
    )
    write_jsonl(home / "two.jsonl", HUMANEVAL[:2])
    return load_recipe(home / "loaded.yaml", overrides)


def assert_greedy_as_in_transformers(recipe, tokenizer, model, prompts):
    for sample, prompt in zip(results(recipe, "solve-functions", "loaded").samples(), prompts, strict=True):
        asked = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**asked, do_sample=False, max_new_tokens=12)[0, asked["input_ids"].size(1) :].tolist()
        assert sample.prompt == tokenizer.decode(asked["input_ids"][0])
        assert list(sample.ids) == ids[: len(sample.ids)]
        assert len(sample.ids) == len(ids) or any(stop in tokenizer.decode(sample.ids) for stop in HUMANEVAL_STOPS)


def test_a_loaded_model_gets_the_samples_and_the_bits_of_transformers(pretrained, tmp_path):
    source, folder = pretrained / "store/runs/tiny/pretrain/model", tmp_path / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(source, max_position_embeddings=200, initializer_range=0.5)
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    evaluate(recipe := loaded(tmp_path, folder, "evaluate.last_newline=keep"))
    assert_greedy_as_in_transformers(recipe, tokenizer, model, [each["prompt"] for each in HUMANEVAL[:2]])
    pairs = [(each["prompt"], each["canonical_solution"]) for each in HUMANEVAL[:2]]
    bits = sum(bits_in_transformers(model, tokenizer, *pair) for pair in pairs)
    expected = bits / sum(len(solution) for _, solution in pairs)
    assert scores(recipe, "loaded")["functions solutions bits per byte"] == pytest.approx(expected, rel=1e-4)


def test_held_out_bits_per_byte_are_those_of_transformers(unscored):
    recipe = resolve(project(unscored, "evaluate.sets={functions: null, tasks: null}", "evaluate.held_out_bytes=30"))
    assert evaluate(recipe) == ["pretrain-held-out"]
    folder = f"{train_folder(recipe, 'pretrain').location}/model"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
    for source, drawn in held_out_texts(mixture_folder(recipe), 30).items():
        expected = sum(bits_in_transformers(model, tokenizer, "", text) for text in drawn) / len(
            "".join(drawn).encode()
        )
        assert scores(recipe)[f"held-out {source} bits per byte"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_smollm2_gives_the_greedy_samples_of_transformers_and_is_not_asked_to_infill(tmp_path):
    if not isinstance(try_to_load_from_cache(SMOLLM2, "model.safetensors"), str):
        pytest.skip(f"needs the model: hf download {SMOLLM2}")
    recipe = loaded(tmp_path, SMOLLM2)
    assert evaluate(recipe) == ["loaded-solve-functions"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    prompts = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": f"Complete this function.\n```python\n{opening}\n```"}],
            add_generation_prompt=True,
            tokenize=False,
        )
        + f"```python\n{opening}"
        for opening in (each["prompt"].strip() for each in HUMANEVAL[:2])
    ]
    assert_greedy_as_in_transformers(recipe, tokenizer, model, prompts)
    assert "no fill-in-the-middle tokens" in " ".join(evaluation_folder(recipe).evaluation().models[0].notes)


def test_a_vision_model_is_scored_on_text_through_its_decoder(home):
    text = train_folder(project(home), "pretrain")
    files = text.read_model(*text.model_files())
    weights = {
        f"language_model.{name}": each for name, each in safetensors.torch.load(files["model.safetensors"]).items()
    }
    files["model.safetensors"] = safetensors.torch.save(weights | {"vision_tower.weight": torch.ones(1)})
    files["config.json"] = json.dumps({"text_config": json.loads(files["config.json"])}).encode()
    replace(text, folder="runs/seeing/vlm").write_model(text.model().standing, files)
    evaluate(recipe := project(home, "evaluate.models=[pretrain, seeing/vlm]"))
    assert scores(recipe, "seeing/vlm") == scores(recipe)
    assert "decoder is scored alone" in evaluation_folder(recipe).evaluation().models[1].notes[0]


def test_task_ids_and_max_problems_choose_the_problems(tmp_path):
    path = write_jsonl(tmp_path / "many.jsonl", [MBPP[0] | {"task_id": number} for number in range(30)])

    def names(**settings):
        block = EvaluateBlock(sets={"some": {"files": str(path), "task_ids": [11, 20]}}, **settings)
        return [int(each.name) for each in read_sets(block)["some"].problems]

    assert names() == list(range(11, 21))
    assert len(few := names(max_problems=3)) == 3 and set(few) < set(names(max_problems=6)) < set(names())


def test_a_far_longer_prompt_is_sampled_apart_and_keeps_its_place(pretrained):
    source = train_folder(project(pretrained), "pretrain")
    tokenizer, block = PromptBuilder.of(source, EvaluateBlock()).vocabulary.definition, EvaluateBlock(device="cpu")
    worker = Worker(source, read_model_config(source), tokenizer, block, "evaluate", WorkerInfo())
    requests = [Request(tuple(range(20, 20 + length)), (length,)) for length in (2, 40, 3)]
    sampling = Sampling(4, 1.0, ())
    with mock.patch.object(DecoderSampler, "sample", autospec=True, side_effect=DecoderSampler.sample) as sample:
        together = [group[0].ids for group in worker.sample(requests, sampling)]
    assert [call.args[1] for call in sample.call_args_list] == [requests[::2], requests[1:2]]
    assert together == [worker.sample([each], sampling)[0][0].ids for each in requests]
