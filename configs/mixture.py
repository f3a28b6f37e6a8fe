"""The recipe's `mixture` block: its size, its tokenizer, and its sources with their shares and filters."""

import math
import shlex
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from tokenloom.configs.blocks import (
    EDITION,
    Address,
    Block,
    Count,
    CountOrAll,
    Edition,
    FunctionName,
    HeldOut,
    Holdout,
    KeptOut,
    Labels,
    Location,
    Name,
    Number,
    Operational,
    Rate,
    Resolved,
    RunName,
    Share,
    SingleSet,
    Texts,
    Whole,
)
from tokenloom.configs.quotas import Phases, row_count, token_quotas, total_quotas

MAX_SHARDS = 100_000  # their five-digit names sort in order
_UNUSED_SPAN_CHARS = 2000  # of a source without FIM, so that its pieces' keys do not follow `seq_len`


class SelectBlock(Block):
    like: SingleSet
    """Keep what is like these examples: texts, repositories, folders, or records of any other layout."""
    keep: Annotated[Rate, Field(gt=0)]
    """Keep this share of the texts or files that pass the source's other filters."""


class FiltersBlock(Block):
    """Each filter judges a text, or one file of a repository, unless it says otherwise."""

    license_types: Labels | None = None
    """Keep only what has one of these values in its `license_type` field, in any letter case."""
    languages: Labels | None = None
    """Keep only what has one of these values in its `language` field, in any letter case."""
    language_rates: Annotated[dict[Location, Rate], Field(min_length=1)] | None = None
    """Keep this share of each language's files, as in {Python: 1, other: 0.1}. `other` defaults to 1."""
    drop_vendored: bool = False
    """Drop vendored code: files whose `is_vendor` field is set."""
    drop_generated: bool = False
    """Drop generated code: files whose `is_generated` field is set, as it is in `folders`."""
    min_score: Number | None = None
    """Keep only what has at least this value in its `score` field."""
    min_chars: Count | None = None
    """Drop a text or a file with fewer characters than this."""
    max_chars: Count | None = None
    """Drop a text or a file with more characters than this."""
    quality: bool = False
    """Drop code that fails rules of thumb: tiny, minified, generated, repetitive, or mostly data or comments."""
    secrets: bool = True
    """Drop what holds a credential, such as a key or a password."""
    select: SelectBlock | None = None
    """Keep only the texts or files that a classifier finds most like your examples."""
    max_repository_tokens: Count | None = None
    """Keep a repository's files, in order, as long as each fits within this many tokens in all."""
    drop_repeated_paths: bool = True
    """Keep only the first file of each path in a repository."""
    drop_duplicates: bool = False
    """Drop exact duplicates within the source, keeping the first. Repositories are compared without their names."""
    near_duplicates: Annotated[Rate, Field(ge=0.5)] | None = None
    """Keep the first of the source's texts or files that are this alike: a Jaccard similarity from 0.5 to 1."""
    function: Annotated[FunctionName | None, Operational] = None
    """Keep what your own function accepts, given as FILE.py:function. It is called with a dict of fields."""

    @model_validator(mode="after")
    def _some_size_passes(self) -> Self:
        if self.min_chars and self.max_chars and self.min_chars > self.max_chars:
            raise ValueError("has `min_chars` above `max_chars`, which keeps nothing. Change one")
        return self

    @model_validator(mode="after")
    def _each_language_once(self) -> Self:
        if self.language_rates and len(set(map(str.casefold, self.language_rates))) < len(self.language_rates):
            raise ValueError("names one language twice in `language_rates`, in two letter cases. Use one spelling")
        return self


class SourceBlock(Block):
    mode: ClassVar[str] = "pretrain"

    share: Share = Decimal(0)
    """The source gives this share of the tokens, as 0.75 or 75%. Without one, it is only in phases that name it."""
    dataset: SingleSet
    """The source's records come from these files or folders, or from a data set on the Hugging Face Hub."""
    kind: Literal["text", "file", "repository"] = "text"
    """A record of the source is one `text`, one `file` of code, or a `repository` of files."""
    split_by_language: bool = False
    """Make one document of each language of a repository."""
    fim_rate: Rate = 0.0
    """This share of the source's files is rearranged for fill-in-the-middle (FIM) training."""
    fim_span_chars: Count | None = None
    """A FIM span has at most this many characters. The default, `seq_len`, keeps most spans within one row."""
    fim_line_rate: Rate = 0.75
    """In this share of FIM spans the middle is the rest of a line or a few lines. The others are cut anywhere."""
    epochs: Annotated[Count, Field(le=1000)] = 1
    """The source may be used this many times to reach its share. Each repeat is reshuffled."""
    filters: FiltersBlock = FiltersBlock()
    """These filters drop some of the source's texts or files before they are tokenized."""
    held_out: HeldOut | None = None
    """Hold out a list of this source's repositories or paths, `all` of it, or `mixture.holdout` drawn `by_file`."""

    @property
    def held_out_names(self) -> list[str]:
        """The globs of what is held out by name, in place of a drawn share."""
        return self.held_out if isinstance(self.held_out, list) else ["*"] if self.held_out == "all" else []

    @property
    def needs(self) -> tuple[str, ...] | None:
        """The fields that the filters read, or None for whole records."""
        filters = self.filters
        used = {
            "license_type": filters.license_types,
            "language": filters.languages or filters.language_rates or self.split_by_language,
            "is_vendor": filters.drop_vendored,
            "is_generated": filters.drop_generated,
            "score": filters.min_score is not None,
        }
        return None if filters.function else tuple(name for name, wanted in used.items() if wanted)

    @property
    def decodes_late(self) -> bool:
        """Whether a file's content is to stay undecoded until its language has been judged."""
        return self.kind == "repository" and bool(self.filters.languages or self.filters.language_rates)

    @model_validator(mode="after")
    def _files_are_there(self) -> Self:
        if self.fim_rate and self.kind == "text":
            raise ValueError("has a `fim_rate`, which needs `kind: repository` or `kind: file`")
        if self.split_by_language and self.kind != "repository":
            raise ValueError("has `split_by_language`, which needs `kind: repository`")
        if self.dataset.folders and (self.filters.license_types or self.filters.min_score is not None):
            raise ValueError("filters by licence or score, which files in `folders` do not have. Remove that filter")
        if self.filters.max_repository_tokens and self.kind != "repository":
            raise ValueError("has `filters.max_repository_tokens`, which needs `kind: repository`")
        return self


class DecontaminateBlock(Block):
    sets: Annotated[dict[Name, SingleSet], Field(min_length=1)]
    """Keep these named benchmarks out of the training data. Every text field of their records counts."""
    words: Annotated[Count, Field(ge=3, le=100)] = 13
    """A text or file is dropped if it shares an n-gram of this many words with one of the sets."""
    short_texts: bool = False
    """Also drop what holds, whole, a text of a set that has six words or more but fewer than `words`."""


class TrainTokenizerBlock(Block):
    vocab_size: Annotated[Count, Field(ge=272, le=2**20)] = 32768
    """The byte-level BPE has this many tokens, special tokens included."""
    sample_chars: Count = 40_000_000
    """The tokenizer is trained on this many characters, in equal parts from each source."""


class TokenizerBlock(Block):
    train: TrainTokenizerBlock | None = None
    """Train a byte-level BPE tokenizer on the sources."""
    load: Annotated[Location | None, Operational] = None
    """Use an existing tokenizer: a tokenizer.json, a folder that holds one, or a model on the Hub."""
    fim_order: Literal["psm", "spm"] | None = None
    """A FIM span has its prefix first (`psm`) or its suffix (`spm`, the default for a loaded model that lacks FIM)."""
    for_loaded_model: Annotated[SkipJsonSchema[bool], Resolved, Field(exclude=True)] = False

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.train is None) == (self.load is None):
            raise ValueError("needs exactly one of `train` and `load`")
        return self


class SlurmBlock(Block):
    jobs: Count = 4
    """Submit this many Slurm jobs of workers."""
    cores: Count = 16
    """Each Slurm job has this many cores, with one worker on each."""
    memory_gb: Count | None = None
    """Each Slurm job has this many GiB of memory. The default is 2 for each core."""
    minutes: Count = 240
    """Each Slurm job may run for this many minutes."""
    options: Texts = []  # noqa: RUF012
    """Give sbatch these further options, such as --partition=cpu."""
    interface: str | None = None
    """The Slurm nodes reach this machine on this network interface, such as ib0."""

    @property
    def job_memory_gb(self) -> int:
        return self.memory_gb or 2 * self.cores

    @field_validator("options")
    @classmethod
    def _one_line_each(cls, options: list[str]) -> list[str]:
        for option in options:
            if not (option.startswith("-") and option.isprintable() and shlex.split(option)):
                raise ValueError("should be options of sbatch, each on one line, such as --partition=cpu")
        return options


class PhaseBlock(Block):
    tokens: Count
    """The phase has this many training tokens, such as 6B."""
    shares: dict[Name, Share] | None = None
    """The sources have these shares in the phase, and one that is left out has none. The default is their own."""


class MixtureBlock(Block):
    edition: Edition = EDITION
    kept_out: KeptOut = {}  # noqa: RUF012
    ancestors: Annotated[SkipJsonSchema[tuple[str, ...]], Resolved, Field(exclude=True)] = ()
    """The other mixtures that the model of `pretrain.from` was trained on, by name, the earliest first."""
    ancestor_rows: Annotated[SkipJsonSchema[dict[str, int]], Resolved, Field(exclude=True)] = {}  # noqa: RUF012
    """How many rows it read, of each that it did not read to the end."""
    follows_latest: Annotated[SkipJsonSchema[bool], Resolved, Field(exclude=True)] = False
    """Whether `pretrain.from` holds `{latest}`, so that a run with nothing new has nothing to do."""
    name: Annotated[RunName | None, Operational] = None
    """The mixture is stored under this name, and recipes that give the same share it. The default is the recipe's."""
    seed: Whole = 0
    """This seeds the mixture's shuffle, its held-out set and fill-in-the-middle."""
    total_tokens: CountOrAll
    """The mixture has this many training tokens, such as 30B. `all` takes the most that the sources allow."""
    phases: Annotated[list[PhaseBlock], Field(min_length=1)] | None = None
    """These phases follow one another, each with its own shares. `total_tokens` may then be left out."""
    seq_len: Annotated[Count, Field(le=2**20)] = 2048
    """The model is trained to predict this many tokens in each row: the sequence length."""
    shard_rows: Count = 32768
    """Each Parquet shard holds this many rows (sequences)."""
    turn_rows: Count = 1
    """This many consecutive rows come from one source. Set to `pretrain.batch_rows`, each step has one source."""
    holdout: Holdout = 0.001
    """About this share of each source's tokens is held out for validation, and is not part of `total_tokens`."""
    unit_bytes: Annotated[Count, Field(ge=1000)] = 32_000_000
    """One task tokenizes this many bytes of a source's file."""
    tokenizer: TokenizerBlock = TokenizerBlock(train=TrainTokenizerBlock())
    """Train a tokenizer, or load one. The default is that of the model that pretraining starts from, if any."""
    sources: Annotated[dict[Name, SourceBlock], Field(min_length=1)]
    """Mix these named data sources. Their shares must sum to exactly 1."""
    decontaminate: DecontaminateBlock | bool | None = None
    """Drop texts and files that hold a problem of `evaluate.sets`, unless false. A block names further sets."""
    reuse_fitted: Annotated[bool | None, Operational] = None
    """Use the trained tokenizer and the classifiers of an earlier mixture with these settings, though the sources'
    content has changed. The default is on if a source is `folders`, and else off."""
    cache_pieces: Annotated[bool, Operational] = True
    """With a store on S3, keep the pieces that this machine makes in TMPDIR during the run, to spare their download."""
    workers: Annotated[Count | None, Operational] = None
    """This many local processes build the mixture. The default is one for each core."""
    scheduler: Annotated[Address | None, Operational] = None
    """The workers of the running Dask scheduler at this address build the mixture."""
    slurm: Annotated[SlurmBlock | None, Operational] = None
    """Run the mixture's workers as Slurm jobs."""

    @property
    def further_sets(self) -> DecontaminateBlock | None:
        return self.decontaminate if isinstance(self.decontaminate, DecontaminateBlock) else None

    @property
    def holds_out(self) -> bool:
        return bool(self.holdout) or any(source.held_out_names for source in self.sources.values())

    @property
    def is_local(self) -> bool:
        return not (self.scheduler or self.slurm)

    @property
    def phase_quotas(self) -> Phases:
        """Without `phases` there is one. With `total_tokens: all` there is none until the mixture's plan is stored."""
        if self.total_tokens == "all":
            return ()
        phases = self.phases or [PhaseBlock(tokens=self.total_tokens)]
        return tuple(token_quotas(self._shares_in(phase), phase.tokens) for phase in phases)

    @property
    def quotas(self) -> dict[str, int]:
        """Each source's tokens over all phases."""
        return total_quotas(self.phase_quotas)

    @property
    def shares(self) -> dict[str, Fraction]:
        """Each source's share of the whole mixture."""
        if self.phases:
            return {name: Fraction(quota, int(self.total_tokens)) for name, quota in self.quotas.items()}
        return {name: Fraction(source.share) for name, source in self.sources.items()}

    @property
    def reuses_fitted(self) -> bool:
        has_folders = any(source.dataset.folders for source in self.sources.values())
        return has_folders if self.reuse_fitted is None else self.reuse_fitted

    def with_fim_spans(self) -> Self:
        """Returns the block with each source's `fim_span_chars`. Code has about three characters to a token."""

        def chars(source: SourceBlock) -> int:
            return source.fim_span_chars or (self.seq_len if source.fim_rate else _UNUSED_SPAN_CHARS)

        sources = {name: source.filled(fim_span_chars=chars(source)) for name, source in self.sources.items()}
        return self.filled(sources=sources)

    def quotas_of(self, total_tokens: int) -> dict[str, int]:
        return token_quotas(self.shares, total_tokens)

    def _shares_in(self, phase: PhaseBlock | None) -> dict[str, Decimal]:
        if phase and phase.shares is not None:
            return dict.fromkeys(self.sources, Decimal(0)) | phase.shares
        return {name: source.share for name, source in self.sources.items()}

    def check_quotas(self, phases: Phases) -> None:
        """Raises `ValueError` unless each source that is trained on has a token, and the shards are few enough."""
        for name, share in (total_quotas(phases) or self.shares).items():
            if self.sources[name].held_out == "all":
                if share:
                    raise ValueError(f"gives a share to {name}, which has `held_out: all`. Remove one")
            elif not share:
                raise ValueError(f"leaves {name} no token. Raise its share or `total_tokens`")
        if (least := math.ceil(row_count(phases, self.seq_len) / MAX_SHARDS)) > self.shard_rows:
            raise ValueError(f"has over {MAX_SHARDS:,} shards. Raise `shard_rows` to {least} or more")

    @model_validator(mode="before")
    @classmethod
    def _phases_give_the_total(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not given.get("phases"):
            return given
        try:
            return {"total_tokens": sum(PhaseBlock.model_validate(each).tokens for each in given["phases"])} | given
        except (ValidationError, TypeError):  # `phases` reports that, and no total is to be missed beside it
            return {"total_tokens": "all"} | given

    @model_validator(mode="after")
    def _shares_cover_the_total(self) -> Self:
        if self.phases and (tokens := sum(phase.tokens for phase in self.phases)) != self.total_tokens:
            raise ValueError(
                f"has `total_tokens: {self.total_tokens}`, but its `phases` have {tokens:,} tokens. "
                "Change those, or set `total_tokens` or `phases` to null"
            )
        for number, phase in enumerate(self.phases or [None], 1):
            shares, where = self._shares_in(phase), f" in phase {number}" if phase else ""
            if strays := [name for name in shares if name not in self.sources]:
                raise ValueError(f"has no source {strays[0]} for its share{where}. Name {', '.join(self.sources)}")
            if (total := sum(shares.values())) != 1:
                listed = ", ".join(f"{name} {share}" for name, share in shares.items())
                raise ValueError(
                    f"has shares{where} that sum to {total}, not 1 ({listed}). "
                    "Change a share, or set an inherited source to null to drop it"
                )
        if self.scheduler and self.slurm:
            raise ValueError("has both `scheduler` and `slurm`. Remove one")
        if self.shard_rows * (self.seq_len + 1) >= 2**31:
            raise ValueError(f"has shards of 2^31 ids or more. Lower `shard_rows` to {2**26 // self.seq_len}")
        self.check_quotas(self.phase_quotas)
        return self
