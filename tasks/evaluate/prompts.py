"""Builds a model's prompts as the public harnesses and llama.cpp do, and turns its samples into programs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from tokenizers import Tokenizer

from tokenloom.configs.evaluate import EvaluateBlock, SampleBlock
from tokenloom.errors import DataError
from tokenloom.tasks.data.chat import Prompter, as_paragraphs
from tokenloom.tasks.data.dataset import BadRecord
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.data.tokenizer import NO_SPECIAL_TOKEN, Vocabulary
from tokenloom.tasks.evaluate.inputs import Source
from tokenloom.tasks.mixture.tokenizer import first_token
from tokenloom.tasks.model.samples import Passage, shared_prefix
from tokenloom.tasks.model.sources import Pretrained
from tokenloom.tasks.rewards.answers import program_of, with_opened_reasoning
from tokenloom.tasks.train.tokenizer_files import start_prompter

# Where bigcode-evaluation-harness ends a sample.
HUMANEVAL_STOPS = ("\nclass", "\ndef", "\n#", "\n@", "\nprint", "\nif", "\n```")
MBPP_STOPS = ("\nclass", "\nassert", '\n"""', "\nprint", "\nif", "\n<|/", "\n```")
_FENCE = "```python\n"


@dataclass(frozen=True)
class Prompt:
    """What one sample is drawn for. It passes if it equals the `middle`, or else passes the tests of the `problem`.

    Its program is the sample within `frame`, or without one what RL would run.
    """

    name: str
    number: int
    ids: tuple[int, ...]
    stop: tuple[str, ...] = ()
    problem: Problem | None = None
    frame: tuple[str, str] | None = None
    middle: str = ""


@dataclass(frozen=True)
class PromptBuilder:
    """Prompts one model. `first` holds the ids that begin a plain text, such as a BOS token."""

    prompter: Prompter
    block: EvaluateBlock | SampleBlock
    first: tuple[int, ...]
    own_size: int | None = None
    """How many tokens a loaded model has. Ours follow them, and it has never seen those."""

    @classmethod
    def of(cls, source: Source, block: EvaluateBlock | SampleBlock) -> Self:
        """Reads the tokenizer. A loaded model's text begins as its own has it, and gets no token that it never had."""
        prompter = start_prompter(source)
        prompter = replace(prompter, chat=prompter.chat and block.prompts != "plain")
        vocabulary = prompter.vocabulary
        if not isinstance(source, Pretrained):
            return cls(prompter, block, (prompter.first_id,))
        own = source.describe()
        first = first_token(Tokenizer.from_str(own.tokenizer))
        return cls(prompter, block, (vocabulary.entries[first],) if first else (), own.size)

    @property
    def is_loaded(self) -> bool:
        return self.own_size is not None

    @property
    def can_infill(self) -> bool:
        special = self.vocabulary.special_tokens
        return self._knows(max(special.fim_prefix, special.fim_suffix, special.fim_middle))

    @property
    def infill_stop_ids(self) -> tuple[int, ...]:
        return tuple(sorted({*self.vocabulary.special_ids, *self.stop_ids}))

    @property
    def vocabulary(self) -> Vocabulary:
        return self.prompter.vocabulary

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """A loaded model stops where `transformers` does, and also at the end of its turn."""
        prompter = self.prompter
        if not (self.is_loaded and prompter.own_stop_ids):
            return prompter.stop_ids
        return (*prompter.own_stop_ids, prompter.eos_id) if prompter.chat else prompter.own_stop_ids

    @cached_property
    def keeps_newline(self) -> bool:
        """Whether a prompt keeps its last newline. One that ends within a token is unlike anything in training.

        GPT-2's tokens join a newline to the indent after it, and Qwen's and ours to the quotes before it.
        """
        if self.block.last_newline != "auto":
            return self.block.last_newline == "keep"
        prompt, whole = self._plain('    """\n'), self._plain('    """\n    return')
        return whole[: len(prompt)] == prompt

    def describe(self, problems: Sequence[Problem]) -> str:
        """Says how the problems are prompted, for the report."""
        if self.block.prompts == "rl":
            return "as in RL"
        style = "as a chat" if self.prompter.chat else "as plain text"
        if any(each.opening for each in problems):
            return f"{style}, {'with' if self.keeps_newline else 'without'} the last newline"
        return style

    def prompts(self, problem: Problem) -> Iterator[Prompt]:
        if self.block.prompts == "rl" or not (problem.opening or problem.brief):
            prompt = Prompt(problem.name, 0, self._request(problem, problem.prompt(self.prompter.chat)), (), problem)
        else:
            opening = problem.opening if self.keeps_newline else problem.opening.strip()
            stop = HUMANEVAL_STOPS if opening else MBPP_STOPS
            prompt = Prompt(problem.name, 0, self._ids(problem, opening), stop, problem, (opening, ""))
        return (replace(prompt, number=number) for number in range(self.block.samples))

    def gaps(self, problem: Problem) -> Iterator[Prompt]:
        """Yields an infilling prompt for each line. Our own models have met that only in a repository's file."""
        special, lines = self.vocabulary.special_tokens, problem.solution.split("\n")
        header = [] if self.is_loaded else [special.file_sep, *self._within("solution.py\n")]
        ordered = self.vocabulary.in_fim_order
        for number in problem.lines:
            prefix = problem.opening + "".join(f"{line}\n" for line in lines[:number])
            suffix = "\n".join(lines[number + 1 :])
            then = [*ordered(special.fim_prefix, special.fim_suffix), NO_SPECIAL_TOKEN]
            gap = self.vocabulary.encode(["", *ordered(prefix, suffix)], then, opening=[1] if self.is_loaded else [])
            ids = (*self.first, *header, *gap.values.tolist(), special.fim_middle)
            yield Prompt(problem.name, number, ids, ("\n",), problem, (prefix, f"\n{suffix}"))

    def infill_ids(self, prefix: str, suffix: str, room: int) -> tuple[int, ...]:
        """Returns the prompt that llama.cpp's /infill makes. If it is too long, the suffix gets a quarter."""
        special = self.vocabulary.special_tokens
        names = {special.repo_name: "myproject\n", special.file_sep: "filename\n"}
        header = [at for token, name in names.items() if self._knows(token) for at in (token, *self._within(name))]
        header += self.first if self.is_loaded or self.prompter.bos else ()
        header = header if 2 * len(header) < room else []
        room, before, after = room - len(header) - 3, self._within(prefix), self._within(suffix)
        after = after[: max(room // 4, room - len(before))]
        before = before[max(0, len(before) + len(after) - room) :]
        one, other = self.vocabulary.in_fim_order((special.fim_prefix, *before), (special.fim_suffix, *after))
        return (*header, *one, *other, special.fim_middle)

    def prefix_ids(self, prefix: str, suffix: str, room: int) -> tuple[int, ...]:
        """Returns the prefix as a plain text, less any last space that would be part of the next word's token."""
        return (*self.first, *self._encode(prefix + "x")[:-1][len(self.first) - room :])

    def reference(self, problem: Problem) -> Passage:
        """Returns the solution after its prompt. They are encoded together, and a token that spans both is measured."""
        prompt, whole = self._ids(problem, problem.opening), self._ids(problem, problem.opening + problem.solution)
        return Passage(whole, max(1, shared_prefix(prompt, whole)))

    def document(self, text: str) -> Passage:
        first = self.first or (self.vocabulary.special_tokens.end_of_text,)
        return Passage((*first, *self._encode(text)), len(first))

    def program(self, prompt: Prompt, sample: str) -> str:
        if prompt.frame:
            return sample.join(prompt.frame)
        assert prompt.problem
        sample = with_opened_reasoning(self.vocabulary.decode(prompt.ids), sample)
        return program_of(prompt.problem, sample, self.prompter.chat)

    def answer(self, prompt: Prompt, sample: str) -> str:
        """Returns a sample as an assistant would say it. Bare code becomes the whole program, in a fence."""
        assert prompt.problem
        if not prompt.frame and (self.prompter.chat or not prompt.problem.asks_for_code):
            return with_opened_reasoning(self.vocabulary.decode(prompt.ids), sample).strip()
        return _FENCE + self.program(prompt, sample).strip("\n").rstrip() + "\n```"

    def _ids(self, problem: Problem, code: str) -> tuple[int, ...]:
        """Returns the prompt, up to the end of the `code` that the answer has so far."""
        chat = self.prompter.chat
        if self.block.prompts == "rl" or not (problem.opening or problem.brief):
            request = problem.prompt(chat) if chat or not problem.opening else ""
            return self._request(problem, request, code)
        if chat:
            return self._request(problem, problem.brief or problem.statement, _FENCE + code)
        docstring = f'"""\n{problem.brief}\n"""\n' if problem.brief else ""
        return self._plain(as_paragraphs(problem.earlier) + docstring + code)

    def _request(self, problem: Problem, request: str, prefill: str = "") -> tuple[int, ...]:
        try:
            return tuple(self.prompter.encode(request, prefill, problem.earlier).tolist())
        except BadRecord as error:
            raise DataError(f"Problem {problem.name} cannot be posed, since {error}") from None

    def _knows(self, token: int) -> bool:
        return self.own_size is None or token < self.own_size

    def _within(self, text: str) -> list[int]:
        return self.vocabulary.encode([text], opening=[]).values.tolist()

    def _plain(self, text: str) -> tuple[int, ...]:
        return (*self.first, *self._encode(text))

    def _encode(self, text: str) -> list[int]:
        return self.vocabulary.encode([text]).values.tolist()
