"""Compares llama.cpp's server with `transformers` on the folder that a GGUF file was made from."""

import re

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.services.llama import llama_server

AWKWARD = [
    "def größe(x):\r\n\treturn  x ** 1234567  # isn't I'LL\n\n    \n",
    " 中文 🙂👩‍👩‍👧 ½² naïve\u00a0x\u200b",
    "a" + " " * 300 + "b\n\n\n" + "=" * 200,
    "\n  <|im_start|>x<|fim_prefix|> 3.14e-10",
]
NEW_TOKENS = 12


def assert_runs_alike(file, folder, request, texts=AWKWARD):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # The server fails on an answer that is not UTF-8, which random weights give. It also stops at a new file.
    banned = [each for each in range(len(tokenizer)) if "\ufffd" in tokenizer.decode([each])]
    banned += range(len(tokenizer), model.config.vocab_size)
    banned += [each for name, each in tokenizer.get_added_vocab().items() if re.search("file_sep|repo_?name", name)]
    greedy = {"n_predict": NEW_TOKENS, "temperature": 0, "return_tokens": True, "cache_prompt": False}
    greedy["logit_bias"] = [[each, False] for each in banned]

    def generated(ids):
        options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "suppress_tokens": banned}
        return model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist()

    with llama_server(file) as ask:
        # An end-of-text that opens a text is left to the prompt, since llama.cpp would also put it within an infill's.
        opening = "<|endoftext|>" if tokenizer.decode(tokenizer("")["input_ids"]) == "<|endoftext|>" else ""
        for text in texts:
            assert ask("/tokenize", content=opening + text, add_special=True)["tokens"] == tokenizer(text)["input_ids"]
        prompt, ids = opening + request, tokenizer(request)["input_ids"]
        if tokenizer.init_kwargs.get("tokenloom_prompts_as_chat"):
            messages = [{"role": "user", "content": request}]
            prompt = ask("/apply-template", messages=messages)["prompt"]
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            assert ask("/v1/chat/completions", messages=messages, max_tokens=1)["usage"]["prompt_tokens"] == len(ids)
        answer = ask("/completion", prompt=prompt, **greedy)
        assert (answer["tokens_evaluated"], answer["tokens"]) == (len(ids), generated(ids))

        filled = ask("/infill", input_prefix="def f(x):\n", input_suffix="\n", **greedy)
        assert "fim_prefix" in filled["prompt"] and filled["prompt"].endswith(("<|fim_middle|>", "<fim_middle>"))
        assert "<|endoftext|>" not in filled["prompt"]
        if "▁" in tokenizer.get_vocab():  # Llama 2's spaces do not survive the prompt's way back to text
            return
        assert filled["tokens"][0] == generated(tokenizer(filled["prompt"], add_special_tokens=False)["input_ids"])[0]
