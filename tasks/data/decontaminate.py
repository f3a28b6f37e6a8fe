"""Keeps evaluation data out of training data, by runs of words (n-grams). Case, punctuation and spacing play no part.

`ProblemIndex` serves every stage and the evaluation's report. A text holds a problem if it has more than half of the
runs of eight words of the problem's task, of its docstring's description or of its solution. Tests never count, since
innocent code shares their runs. Stored pieces depend on these rules.

`Ngrams` serves `mixture.decontaminate.sets`: a text overlaps if it shares one run with any of their fields.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from tokenloom.configs.blocks import EDITION
from tokenloom.configs.mixture import DecontaminateBlock, MixtureBlock
from tokenloom.configs.rl import RlBlock
from tokenloom.configs.schema import Recipe
from tokenloom.configs.training import SftBlock
from tokenloom.errors import DataError, RecipeError, TokenloomError, error_context
from tokenloom.storage.arrays import Indexes, strings_to_arrow, to_arrow, to_numpy
from tokenloom.storage.mixtures import MixtureFolder
from tokenloom.storage.records import create_table, fingerprint, read_table
from tokenloom.tasks.data.dataset import Dataset
from tokenloom.tasks.data.factory import DatasetFactory
from tokenloom.tasks.data.mixing import is_held_out
from tokenloom.tasks.data.problem_sets import problems_of, read_set
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.data.scanner import Literals
from tokenloom.tasks.data.texts import Repository
from tokenloom.tasks.data.words import Hashes, hash_runs, runs_by_length, squeezed, word_codes, words_of

CONTAMINATED = "holds an evaluation problem"
HELD_OUT = "holds a held-out problem of RL"
"""The reasons under which a record is dropped."""

_SHORTEST_TEXT = 6  # words, for `short_texts` and for a solution
_SIEVE_BITS = 24
_WORDS = 8
_SOLUTION_WORDS = 16  # anyone could have written a shorter solution, so it counts only with its name, to the letter
_SENTENCE_WORDS = 5  # a shorter task counts only as a line of its own
_LINE_BYTES = 12  # of a task's words in the mixture, since any document may have a shorter line
_MOST_SHARING = 3  # a run that more of a set's problems have is their boilerplate
_BOILERPLATE_SAMPLE = 2000  # of RL's training problems
_DESCRIPTION = "(?s).*def .*?(?:{})".format(
    "|".join(rf"{quotes}(.*?)(?:>>>|\b(?:For e|E)xample|{quotes})" for quotes in ('"""', "'''"))
)
_ESCAPED_SPACE = re.compile(r"\\[nrt]")
_SENTENCE_END = re.compile(r"""[\n.?!:"']""")
_STORED = ("name", "task", "opening", "reference")
_NO_HASHES = np.empty(0, np.uint64)


class _Sieve:
    """Rules out most runs that are not among some hashes, with one look-up each."""

    def __init__(self, hashes: Hashes) -> None:
        self._passes = np.zeros(2**_SIEVE_BITS, np.bool_)
        self._passes[hashes >> np.uint64(64 - _SIEVE_BITS)] = True

    def runs(self, text: str, shortest: int, longest: int) -> Hashes:
        lengths = runs_by_length(word_codes(text), shortest, longest)
        return np.concatenate([runs[self._passes[runs >> np.uint64(64 - _SIEVE_BITS)]] for runs in lengths])


@dataclass(frozen=True)
class Ngrams:
    """The sorted hashes of the sets' runs of words, and for each the first set that has it."""

    block: DecontaminateBlock
    hashes: Hashes
    sets: Indexes

    @classmethod
    def of(cls, block: DecontaminateBlock) -> "Ngrams":
        found = []
        for name, each in block.sets.items():
            dataset = DatasetFactory.reader({"mode": "pretrain", "kind": "fields", "dataset": each}).open()
            with error_context(f"mixture.decontaminate.sets.{name}"):
                found.append(np.concatenate([_NO_HASHES, *_distinctive_runs(dataset, block)]))
                if not len(found[-1]):
                    raise DataError(f"no field has {_shortest_run(block)} words. Lower `words`, or name other files.")
        hashes, first = np.unique(np.concatenate(found), return_index=True)
        return cls(block, hashes, np.repeat(np.arange(len(found)), list(map(len, found)))[first])

    @classmethod
    def frozen(cls, folder: MixtureFolder, block: DecontaminateBlock) -> "Ngrams":
        """Returns the mixture's stored n-grams. The sets are read only the first time, so workers never need them."""
        if not folder.store.exists(folder.ngrams_key):
            made = cls.of(block)
            table = pa.table([to_arrow(made.hashes), to_arrow(made.sets)], ["hash", "set"])
            create_table(folder.store, folder.ngrams_key, table)
        hashes, sets = map(to_numpy, read_table(folder.store, folder.ngrams_key).columns)
        return cls(block, hashes, sets)

    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(
            self.hashes.tobytes() + self.sets.tobytes() + " ".join(self.block.sets).encode()
        )

    @cached_property
    def _sieve(self) -> _Sieve:
        return _Sieve(self.hashes)

    def overlap(self, text: str) -> str | None:
        """Returns the first set with which the text shares a run of words."""
        hashes = self._sieve.runs(text, _shortest_run(self.block), self.block.words)
        at = np.minimum(np.searchsorted(self.hashes, hashes), len(self.hashes) - 1)
        sets = self.sets[at[self.hashes[at] == hashes]]
        return list(self.block.sets)[int(sets.min())] if len(sets) else None


def _shortest_run(block: DecontaminateBlock) -> int:
    return min(_SHORTEST_TEXT, block.words) if block.short_texts else block.words


def _distinctive_runs(dataset: Dataset[Repository], block: DecontaminateBlock) -> Iterator[Hashes]:
    """Yields the runs that are not mostly numbers: tests are full of 1, 2, 3, and so is innocent text."""
    for record in dataset:
        for field in record.files():
            if len(words := words_of(field.content or "")) >= _shortest_run(block):
                length = min(len(words), block.words)  # a short text is one run
                numbers = np.convolve([word.isdigit() for word in words], np.ones(length), "valid")
                yield hash_runs(words, length)[2 * numbers < length]


class Match(NamedTuple):
    set: str
    problem: str

    @property
    def reason(self) -> str:
        return CONTAMINATED if self.set else HELD_OUT

    def __str__(self) -> str:
        return f"problem {self.problem} of " + (f"evaluate.sets.{self.set}" if self.set else "rl.dataset")


class _IndexedText(NamedTuple):
    """One text of a problem: the runs that tell it from the set's others, and how many of them give it away."""

    match: Match
    words: list[bytes]
    runs: Hashes
    enough: int
    spelling: str = ""
    """A short solution without its spaces, which must be there too."""

    def literals(self) -> list[bytes]:
        """Returns the longest runs, squeezed, and so many that a text with enough of all has one of these."""
        length = min(len(self.words), _WORDS)
        starts = {run: start for start, run in enumerate(hash_runs(self.words, length).tolist())}
        runs = (b"".join(self.words[starts[run] : starts[run] + length]) for run in self.runs.tolist())
        return sorted(runs, key=len)[self.enough - 1 :]


class ProblemIndex:
    """The set without a name is RL's held-out problems, and `trained` are RL's others."""

    def __init__(
        self,
        sets: Mapping[str, Sequence[Problem]],
        edition: int = EDITION,
        trained: Sequence[Problem] = (),
        shortest_task: int = 1,
    ) -> None:
        self._shortest_task = shortest_task
        self._is_thorough = edition > 1
        """Whether it also finds short solutions, short tasks within a line, and text that is quoted as in JSON."""
        self._short: defaultdict[bytes, list[Match]] = defaultdict(list)
        """Tasks of under eight words, which count only where they are a whole line or sentence."""
        self._texts: list[_IndexedText] = []
        for name, problems in sets.items():
            self._add(name, problems, () if name else trained[:: len(trained) // _BOILERPLATE_SAMPLE + 1])
        hashes = np.concatenate([_NO_HASHES, *(text.runs for text in self._texts)])
        order = np.argsort(hashes, kind="stable")
        self._hashes, self._sieve = hashes[order], _Sieve(hashes)
        self._text_of = np.arange(len(self._texts)).repeat([len(text.runs) for text in self._texts])[order].tolist()

    def find(self, text: str) -> dict[Match, bool]:
        """Returns the problems that the text holds, in order, each with whether it is there whole."""
        found: dict[Match, bool] = {}
        text = self._unescaped(text)
        hashes = np.unique(self._sieve.runs(text, _SHORTEST_TEXT, _WORDS))
        starts, ends = (self._hashes.searchsorted(hashes, side) for side in ("left", "right"))
        shared = zip(starts[starts < ends], ends[starts < ends], strict=True)
        for number, count in Counter(each for start, end in shared for each in self._text_of[start:end]).items():
            indexed = self._texts[number]
            if count >= indexed.enough and (not indexed.spelling or indexed.spelling in _spelling(text)):
                found[indexed.match] = found.get(indexed.match, False) or count == len(indexed.runs)
        for words in self._sentences(text) if self._short and self._short_tasks.may_be_in(squeezed(text)) else ():
            found |= dict.fromkeys(self._short.get(b" ".join(words), ()), True)
        return dict(sorted(found.items()))

    def first(self, text: str) -> Match | None:
        """Returns the problem to drop the text for. The evaluation's come before RL's held-out ones."""
        return min(self.find(text), key=lambda match: not match.set, default=None)

    def may_hold(self, text: str) -> bool:
        """Rules out most texts far faster than `find`. The first call takes a second for each thousand problems."""
        return self._literals.may_be_in(squeezed(self._unescaped(text)))

    @cached_property
    def _literals(self) -> Literals:
        return Literals([*self._squeezed_tasks(), *(each for text in self._texts for each in text.literals())])

    @cached_property
    def _short_tasks(self) -> Literals:
        return Literals(self._squeezed_tasks())

    def _squeezed_tasks(self) -> list[bytes]:
        return [task.replace(b" ", b"") for task in self._short]

    def _add(self, name: str, problems: Sequence[Problem], others: Sequence[Problem]) -> None:
        texts = [[(words, np.unique(hash_runs(words, _WORDS))) for words in self._words(each)] for each in problems]
        runs_of_each = [[runs for _, runs in own] for own in texts]
        runs_of_each += [[hash_runs(words, _WORDS) for words in self._words(each)] for each in others]
        every = np.concatenate([_NO_HASHES, *(np.unique(np.concatenate(own)) for own in runs_of_each)])
        hashes, sharing = np.unique(every, return_counts=True)
        for problem, own in zip(problems, texts, strict=True):
            match, task = Match(name, problem.name), own[0][0]
            if len(task) < _WORDS and sum(map(len, task)) >= self._shortest_task:
                self._short[b" ".join(task)].append(match)
            for words, runs in own:
                if len(distinctive := runs[sharing[hashes.searchsorted(runs)] <= _MOST_SHARING]):
                    self._texts.append(_IndexedText(match, words, distinctive, len(distinctive) // 2 + 1))
                elif len(runs):
                    self._texts.append(_IndexedText(match, words, runs, len(runs)))
            words = words_of(solution := self._unescaped(problem.reference))
            if self._is_thorough and _SHORTEST_TEXT <= len(words) < _SOLUTION_WORDS and b"def" in words:
                runs = np.unique(hash_runs(words, min(len(words), _WORDS)))
                self._texts.append(_IndexedText(match, words, runs, len(runs), _spelling(solution)))

    def _words(self, problem: Problem) -> Iterator[list[bytes]]:
        """Yields the words of the task, and of any description and solution."""
        import re2

        yield words_of(self._unescaped(problem.task))
        if description := problem.opening and re2.match(_DESCRIPTION, problem.opening):
            yield words_of(self._unescaped(description[description.lastindex]))
        if len(solution := words_of(self._unescaped(problem.reference))) >= _SOLUTION_WORDS:
            yield solution

    def _unescaped(self, text: str) -> str:
        return _ESCAPED_SPACE.sub("\n", text) if self._is_thorough and "\\" in text else text

    def _sentences(self, text: str) -> Iterator[list[bytes]]:
        yield from map(words_of, text.split("\n"))
        if self._is_thorough:
            yield from (words for words in map(words_of, _SENTENCE_END.split(text)) if len(words) >= _SENTENCE_WORDS)


@lru_cache(maxsize=1)
def _spelling(text: str) -> str:
    return "".join(text.replace("\\", "").split())


@dataclass(frozen=True)
class Decontaminator:
    """What a mixture keeps out of its sources: the problems of the evaluation's `sets`, and further sets' n-grams."""

    sets: dict[str, list[Problem]]
    ngrams: Ngrams | None

    @classmethod
    def of(cls, block: MixtureBlock) -> "Decontaminator":
        """Reads the sets, and stores nothing."""
        return cls(_kept_out(block, "mixture"), Ngrams.of(block.further_sets) if block.further_sets else None)

    @classmethod
    def frozen(cls, folder: MixtureFolder, block: MixtureBlock) -> "Decontaminator":
        """Returns what the mixture has stored. The sets are read only the first time, so workers never need them."""
        if block.kept_out and not folder.store.exists(folder.problems_key):
            rows = [(name, each) for name, problems in _kept_out(block, "mixture").items() for each in problems]
            columns = [[name for name, _ in rows], *([getattr(each, key) for _, each in rows] for key in _STORED)]
            table = pa.table(list(map(strings_to_arrow, columns)), ["set", *_STORED])
            create_table(folder.store, folder.problems_key, table)
        return cls(stored_problems(folder), Ngrams.frozen(folder, block.further_sets) if block.further_sets else None)

    def digest(self) -> str:
        """Returns a hash of all that its verdicts depend on, which is empty if it keeps nothing out."""
        texts = {name: [(each.task, each.opening, each.reference) for each in own] for name, own in self.sets.items()}
        return (self.ngrams.digest() if self.ngrams else "") + (
            fingerprint({"version": 1, "sets": texts}) if texts else ""
        )

    def reason(self, text: str) -> str | None:
        """Returns the reason to drop the text, if there is one."""
        match = self._index.first(text) if self.sets and self._index.may_hold(text) else None
        name = match.set if match else self.ngrams and self.ngrams.overlap(text)
        return f"overlap with {name}" if name else None

    @cached_property
    def _index(self) -> ProblemIndex:
        return ProblemIndex(self.sets, shortest_task=_LINE_BYTES)


def stored_problems(folder: MixtureFolder) -> dict[str, list[Problem]]:
    """Returns the problems that a mixture keeps out, by set, without their tests."""
    sets: dict[str, list[Problem]] = {}
    if folder.store.exists(folder.problems_key):
        for row in read_table(folder.store, folder.problems_key).to_pylist():
            sets.setdefault(row.pop("set"), []).append(Problem(statement="", tests=None, **row))
    return sets


def decontamination_index(recipe: Recipe, stage: str) -> ProblemIndex | None:
    """Returns the index of what the stage is to leave out, if anything: `kept_out`, and what a later RL holds out."""
    block, rl = getattr(recipe, stage), recipe.rl
    sets, trained = _kept_out(block, stage), list[Problem]()
    if rl and rl.holdout and stage not in ("sample", "rl") and block.edition > 1:
        with error_context(f"{stage} leaves out RL's held-out problems, unless rl.holdout is 0. rl"):
            for number, each in chain(*map(enumerate, problems_of(rl).values())):
                problem = replace(each, name=each.name or str(number))
                (sets.setdefault("", []) if is_held_out(problem, rl.holdout, rl.edition) else trained).append(problem)
    return ProblemIndex(sets, block.edition, trained) if sets else None


def _kept_out(block: MixtureBlock | SftBlock | RlBlock, stage: str) -> dict[str, list[Problem]]:
    if block.decontaminate is True and not block.kept_out:
        raise RecipeError(
            f"{stage}.decontaminate leaves out the problems of evaluate.sets, and the recipe has none. "
            f"Name them there, or set {stage}.decontaminate to false."
        )
    sets: dict[str, list[Problem]] = {}
    for name, each in block.kept_out.items():
        try:
            sets[name] = read_set(each, None).every
        except TokenloomError as error:
            remedy = (
                f" The {stage} stage needs this set first, to leave its problems out. Give evaluate.sets.{name} local "
                f"`files`, or set {stage}.decontaminate to false."
            )
            raise type(error)(f"evaluate.sets.{name}: {error}{remedy if each.hub else ''}") from None
    return sets
