"""Keeps evaluation data out of training data, by word n-grams. Case, punctuation and spacing play no part.

`ProblemIndex` serves every stage and the evaluation's report. A text holds a problem if it has more than half of the
8-grams of the problem's task, of its docstring's description or of its solution. Tests never count, since innocent
code shares their n-grams. Stored pieces depend on these rules.

`Decontaminator` serves the mixture. It also drops a text that shares one n-gram with `mixture.decontaminate.sets`.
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
from tokenloom.storage.arrays import strings_to_arrow, to_arrow, to_numpy
from tokenloom.storage.mixtures import MixtureFolder
from tokenloom.storage.records import create_table, fingerprint, read_table
from tokenloom.tasks.data.factory import DatasetFactory
from tokenloom.tasks.data.mixing import is_held_out
from tokenloom.tasks.data.ngrams import Hashes, NgramTable, hash_ngrams, squeezed, words_of
from tokenloom.tasks.data.problem_sets import problems_of, read_set
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.data.scanner import Literals

CONTAMINATED = "holds an evaluation problem"
HELD_OUT = "holds a held-out problem of RL"
"""A record is dropped under one of these two reasons."""

_SHORTEST_TEXT = 6  # words, for `short_texts` and for a solution
_NGRAM_WORDS = 8
_SOLUTION_WORDS = 16  # anyone could have written a shorter solution, so it counts only with its name, to the letter
_SENTENCE_WORDS = 5  # a shorter task counts only as a line of its own
_LINE_BYTES = 12  # of a task's words in the mixture, since any document may have a shorter line
_MOST_SHARING = 3  # an n-gram that more of a set's problems have is their boilerplate
_BOILERPLATE_SAMPLE = 2000  # of RL's training problems
_DESCRIPTION = "(?s).*def .*?(?:{})".format(
    "|".join(rf"{quotes}(.*?)(?:>>>|\b(?:For e|E)xample|{quotes})" for quotes in ('"""', "'''"))
)
_ESCAPED_SPACE = re.compile(r"\\[nrt]")
_SENTENCE_END = re.compile(r"""[\n.?!:"']""")
_STORED = ("name", "task", "opening", "reference")
_NO_HASHES = np.empty(0, np.uint64)
_NO_NGRAMS = NgramTable(_NO_HASHES, np.empty(0, np.int64))


class Match(NamedTuple):
    set: str
    problem: str

    @property
    def reason(self) -> str:
        return CONTAMINATED if self.set else HELD_OUT

    def __str__(self) -> str:
        return f"problem {self.problem} of " + (f"evaluate.sets.{self.set}" if self.set else "rl.dataset")


class _IndexedText(NamedTuple):
    """One text of a problem. Its `ngrams` tell it from the set's others, and `enough` of them give it away."""

    match: Match
    words: list[bytes]
    ngrams: Hashes
    enough: int
    spelling: str = ""
    """A short solution must also be there to the letter, but for its spaces."""

    def literals(self) -> list[bytes]:
        """Returns the longest n-grams, squeezed, and so many that a text with enough of all has one of these."""
        length = min(len(self.words), _NGRAM_WORDS)
        starts = {ngram: start for start, ngram in enumerate(hash_ngrams(self.words, length).tolist())}
        spelt = (b"".join(self.words[starts[each] : starts[each] + length]) for each in self.ngrams.tolist())
        return sorted(spelt, key=len)[self.enough - 1 :]


class ProblemIndex:
    """Finds problems in a text. The set without a name is RL's held-out problems, and `trained` are RL's others."""

    def __init__(
        self,
        sets: Mapping[str, Sequence[Problem]],
        edition: int = EDITION,
        trained: Sequence[Problem] = (),
        shortest_task: int = 1,
    ) -> None:
        self._shortest_task = shortest_task
        self._is_thorough = edition > 1
        """A thorough index also finds short solutions, short tasks within a line, and text quoted as in JSON."""
        self._short: defaultdict[bytes, list[Match]] = defaultdict(list)
        """Tasks of under eight words count only where they are a whole line or sentence."""
        self._texts: list[_IndexedText] = []
        for name, problems in sets.items():
            self._add(name, problems, () if name else trained[:: len(trained) // _BOILERPLATE_SAMPLE + 1])
        hashes = np.concatenate([_NO_HASHES, *(text.ngrams for text in self._texts)])
        order = np.argsort(hashes, kind="stable")
        owners = np.arange(len(self._texts)).repeat([len(text.ngrams) for text in self._texts])
        self._table = NgramTable(hashes[order], owners[order])

    def find(self, text: str) -> dict[Match, bool]:
        """Returns the problems that the text holds, in order, each with whether it is there whole."""
        found: dict[Match, bool] = {}
        text = self._unescaped(text)
        for number, count in Counter(self._table.owners_in(text, _SHORTEST_TEXT, _NGRAM_WORDS)).items():
            indexed = self._texts[number]
            if count >= indexed.enough and (not indexed.spelling or indexed.spelling in _spelling(text)):
                found[indexed.match] = found.get(indexed.match, False) or count == len(indexed.ngrams)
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
        texts = [
            [(words, np.unique(hash_ngrams(words, _NGRAM_WORDS))) for words in self._words(each)] for each in problems
        ]
        per_problem = [[ngrams for _, ngrams in own] for own in texts]
        per_problem += [[hash_ngrams(words, _NGRAM_WORDS) for words in self._words(each)] for each in others]
        every = np.concatenate([_NO_HASHES, *(np.unique(np.concatenate(own)) for own in per_problem)])
        hashes, sharing = np.unique(every, return_counts=True)
        for problem, own in zip(problems, texts, strict=True):
            match, task = Match(name, problem.name), own[0][0]
            if len(task) < _NGRAM_WORDS and sum(map(len, task)) >= self._shortest_task:
                self._short[b" ".join(task)].append(match)
            for words, ngrams in own:
                if len(distinctive := ngrams[sharing[hashes.searchsorted(ngrams)] <= _MOST_SHARING]):
                    self._texts.append(_IndexedText(match, words, distinctive, len(distinctive) // 2 + 1))
                elif len(ngrams):
                    self._texts.append(_IndexedText(match, words, ngrams, len(ngrams)))
            words = words_of(solution := self._unescaped(problem.reference))
            if self._is_thorough and _SHORTEST_TEXT <= len(words) < _SOLUTION_WORDS and b"def" in words:
                ngrams = np.unique(hash_ngrams(words, min(len(words), _NGRAM_WORDS)))
                self._texts.append(_IndexedText(match, words, ngrams, len(ngrams), _spelling(solution)))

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
    """Keeps the problems of the evaluation's `sets`, and the n-grams of the `further` sets, out of a mixture."""

    sets: dict[str, list[Problem]]
    further: DecontaminateBlock | None
    table: NgramTable

    @classmethod
    def of(cls, block: MixtureBlock) -> "Decontaminator":
        """Reads the sets, and stores nothing."""
        further = block.further_sets
        return cls(_kept_out(block, "mixture"), further, _table_of(further) if further else _NO_NGRAMS)

    @classmethod
    def frozen(cls, folder: MixtureFolder, block: MixtureBlock) -> "Decontaminator":
        """Returns what the mixture has stored. The sets are read only the first time, so workers never need them."""
        store, further = folder.store, block.further_sets
        if block.kept_out and not store.exists(folder.problems_key):
            rows = [(name, each) for name, problems in _kept_out(block, "mixture").items() for each in problems]
            columns = [[name for name, _ in rows], *([getattr(each, key) for _, each in rows] for key in _STORED)]
            create_table(store, folder.problems_key, pa.table(list(map(strings_to_arrow, columns)), ["set", *_STORED]))
        if further and not store.exists(folder.ngrams_key):
            made = _table_of(further)
            create_table(
                store, folder.ngrams_key, pa.table([to_arrow(made.hashes), to_arrow(made.owners)], ["hash", "set"])
            )
        table = NgramTable(*map(to_numpy, read_table(store, folder.ngrams_key).columns)) if further else _NO_NGRAMS
        return cls(stored_problems(folder), further, table)

    def digest(self) -> str:
        """Returns a hash of all that its verdicts depend on, which is empty if it keeps nothing out."""
        digest = ""
        if self.further:
            names = " ".join(self.further.sets).encode()
            digest = xxhash.xxh3_128_hexdigest(self.table.hashes.tobytes() + self.table.owners.tobytes() + names)
        texts = {name: [(each.task, each.opening, each.reference) for each in own] for name, own in self.sets.items()}
        return digest + (fingerprint({"version": 1, "sets": texts}) if texts else "")

    def reason(self, text: str) -> str | None:
        """Returns the reason to drop the text, if there is one."""
        if self.sets and self._index.may_hold(text) and (match := self._index.first(text)):
            return f"overlap with {match.set}"
        if (further := self.further) and (sets := self.table.owners_in(text, _shortest_ngram(further), further.words)):
            return f"overlap with {list(further.sets)[min(sets)]}"
        return None

    @cached_property
    def _index(self) -> ProblemIndex:
        return ProblemIndex(self.sets, shortest_task=_LINE_BYTES)


def _table_of(block: DecontaminateBlock) -> NgramTable:
    """Returns the n-grams of every field of the sets, each owned by the first set that has it."""
    found = []
    for name, each in block.sets.items():
        dataset = DatasetFactory.reader({"mode": "pretrain", "kind": "fields", "dataset": each}).open()
        with error_context(f"mixture.decontaminate.sets.{name}"):
            fields = (field.content or "" for record in dataset for field in record.files())
            found.append(np.concatenate([_NO_HASHES, *_distinctive_ngrams(fields, block)]))
            if not len(found[-1]):
                raise DataError(f"no field has {_shortest_ngram(block)} words. Lower `words`, or name other files.")
    hashes, first = np.unique(np.concatenate(found), return_index=True)
    return NgramTable(hashes, np.repeat(np.arange(len(found)), list(map(len, found)))[first])


def _shortest_ngram(block: DecontaminateBlock) -> int:
    return min(_SHORTEST_TEXT, block.words) if block.short_texts else block.words


def _distinctive_ngrams(texts: Iterator[str], block: DecontaminateBlock) -> Iterator[Hashes]:
    """Yields the n-grams that are not mostly numbers: tests are full of 1, 2, 3, and so is innocent text."""
    for words in map(words_of, texts):
        if len(words) >= _shortest_ngram(block):
            length = min(len(words), block.words)  # a short text is one n-gram
            numbers = np.convolve([word.isdigit() for word in words], np.ones(length), "valid")
            yield hash_ngrams(words, length)[2 * numbers < length]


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
            advice = (
                f"the {stage} stage needs this set first, to leave its problems out. Give evaluate.sets.{name} local "
                f"`files`, or set {stage}.decontaminate to false, unless the Hub can give it. "
            )
            raise type(error)(
                f"evaluate.sets.{name}: {advice if each.hub else ''}{error.cause}", error.remedy
            ) from None
    return sets
