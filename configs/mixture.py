"""The recipe's `mixture` block."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tokenloom.configs.blocks import Block, DatasetBlock, Operational
from tokenloom.configs.quotas import token_quotas
from tokenloom.configs.values import Address, Count, Holdout, Location, Name, Rate, Share, Whole

MAX_SHARDS = 100_000  # their five-digit names sort in order


class SourceBlock(Block):
    mode: ClassVar[str] = "pretrain"

    share: Share
    """The source's part of the mixture's tokens."""
    dataset: DatasetBlock
    kind: Literal["text", "repository"] = "text"
    """Whether a record is one text, or a repository of files."""
    fim_rate: Rate = 0.0
    """The share of a repository's files drawn for fill-in-the-middle."""
    fim_span_chars: Count = 2000
    """The longest fill-in-the-middle span, in characters. About `seq_len` keeps most spans within one row."""

    @model_validator(mode="after")
    def _fim_needs_files(self) -> Self:
        if self.fim_rate and self.kind != "repository":
            raise ValueError("has a `fim_rate`, which needs `kind: repository`")
        return self


class TrainTokenizerBlock(Block):
    vocab_size: Annotated[Count, Field(ge=272, le=2**20)] = 32768
    """Entries in the byte-level BPE, control tokens included."""
    sample_chars: Count = 40_000_000
    """How much text it learns from, in equal parts from each source."""


class TokenizerBlock(Block):
    train: TrainTokenizerBlock | None = None
    load: Annotated[Location | None, Operational] = None
    """A tokenizer.json, a folder that holds one, or a model on the Hub."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.train is None) == (self.load is None):
            raise ValueError("needs exactly one of `train` and `load`")
        return self


class MixtureBlock(Block):
    name: Annotated[Name | None, Operational] = None
    """Recipes that give one name share the mixture. The default is the recipe's name."""
    seed: Whole = 0
    total_tokens: Count
    """Supervised tokens over all sources."""
    seq_len: Annotated[Count, Field(le=2**20)] = 2048
    """Supervised tokens in a row."""
    shard_rows: Count = 32768
    turn_rows: Count = 1
    """Rows in one turn of the scheduler."""
    holdout: Holdout = 0.001
    """The share of documents kept for validation, outside the quotas."""
    unit_bytes: Annotated[Count, Field(ge=1000)] = 32_000_000
    """How much of a source file one task tokenizes."""
    tokenizer: TokenizerBlock = TokenizerBlock(train=TrainTokenizerBlock())
    sources: Annotated[dict[Name, SourceBlock], Field(min_length=1)]
    workers: Annotated[Count | None, Operational] = None
    """Worker processes. The default is one for each core."""
    scheduler: Annotated[Address | None, Operational] = None
    """The address of a running Dask scheduler, whose workers then do the work."""

    @property
    def quotas(self) -> dict[str, int]:
        return token_quotas({name: source.share for name, source in self.sources.items()}, self.total_tokens)

    @model_validator(mode="after")
    def _shares_cover_the_total(self) -> Self:
        if (total := sum(source.share for source in self.sources.values())) != 1:
            shares = ", ".join(f"{name} {source.share}" for name, source in self.sources.items())
            raise ValueError(
                f"has shares that sum to {total}, not 1 ({shares}). "
                "Change a share, or set an inherited source to null to drop it"
            )
        if starved := [name for name, quota in self.quotas.items() if not quota]:
            raise ValueError(f"leaves {starved[0]} no token. Raise its share or `total_tokens`")
        if self.shard_rows * (self.seq_len + 1) >= 2**31:
            raise ValueError(f"has shards of 2^31 ids or more. Lower `shard_rows` to {2**26 // self.seq_len}")
        if (rows := sum(-(-quota // self.seq_len) for quota in self.quotas.values())) > MAX_SHARDS * self.shard_rows:
            raise ValueError(f"has over {MAX_SHARDS:,} shards. Raise `shard_rows` to {-(-rows // MAX_SHARDS)} or more")
        return self
