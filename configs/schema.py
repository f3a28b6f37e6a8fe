"""The recipe's schema. A key that a later release adds must default to the behaviour before it."""

from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from tokenloom.configs.quotas import token_quotas
from tokenloom.configs.values import (
    Count,
    Device,
    Globs,
    Holdout,
    Location,
    Name,
    Positive,
    Rate,
    Share,
    StageOfRun,
    Whole,
)

STAGES = ("mixture", "pretrain", "sft", "rl")
MAX_SHARDS = 100_000  # their five-digit names sort in order


class Operational:
    """Marks a key that says where or how fast work runs. It may change between runs of one name."""


class Block(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, serialize_by_alias=True)


class DatasetBlock(Block):
    files: Annotated[Globs | None, Operational] = None
    """Globs of JSON Lines or Parquet files, local or any fsspec URL."""
    hub: str | None = None
    """A data set on the Hugging Face Hub."""
    config: str | None = None
    """The Hub data set's configuration."""
    revision: str | None = None
    """A branch, tag or commit of the Hub data set. The default is its newest commit when the files are listed."""
    split: str | None = None
    """The Hub data set's split. The default is `train`."""
    backend: Annotated[str | None, Operational] = None
    """The reader to use, where the files' extension does not tell."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.files is None) == (self.hub is None):
            raise ValueError("needs exactly one of `files` and `hub`")
        if self.files and (self.config or self.revision or self.split):
            raise ValueError("takes `config`, `revision` and `split` only with `hub`")
        return self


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


class ModelBlock(Block):
    layers: Count = 12
    width: Count = 768
    heads: Count = 12
    kv_heads: Count | None = None
    """Key and value heads. The default is `heads`."""
    ffn_width: Count | None = None
    """The default is 8/3 of `width`, rounded up to a multiple of 64."""
    rope_theta: Positive = 10_000.0
    tie_embeddings: bool = True

    @model_validator(mode="after")
    def _heads_divide(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"has width {self.width} and {self.heads} heads. Make `width` a multiple of twice `heads`")
        if self.kv_heads and self.heads % self.kv_heads:
            raise ValueError(f"has {self.heads} heads and {self.kv_heads} kv_heads. Make `kv_heads` divide `heads`")
        return self


class StageBlock(Block):
    start: Annotated[StageOfRun | None, Operational] = Field(None, alias="from")
    """Another run's model to start from, as RUN/STAGE."""
    learning_rate: Positive
    grad_clip: Positive = 1.0
    """The largest gradient norm."""
    device: Annotated[Device, Operational] = "auto"
    threads: Annotated[Count | None, Operational] = None
    """CPU threads of each process. The default shares the cores among the stage's processes."""
    micro_rows: Annotated[Count, Operational] = 16
    """Rows in one forward pass. Gradients accumulate over the step."""


class SupervisedBlock(StageBlock):
    warmup: Rate = 0.01
    """The share of steps over which the learning rate rises. It then follows a cosine to a tenth."""
    weight_decay: Rate = 0.1
    checkpoint_every: Annotated[Count, Operational] = 1000
    keep_checkpoints: Annotated[Count, Field(ge=2), Operational] = 2
    eval_every: Annotated[Count, Operational] = 1000
    """Steps between measurements of the held-out loss."""
    eval_rows: Annotated[Count, Operational] = 256
    """The most held-out rows to measure, for each source."""


class PretrainBlock(SupervisedBlock):
    batch_rows: Count = 256
    learning_rate: Positive = 6e-4


class SftBlock(SupervisedBlock):
    mode: ClassVar[str] = "sft"

    dataset: DatasetBlock
    epochs: Count = 2
    batch_rows: Count = 32
    learning_rate: Positive = 1e-4
    holdout: Holdout = 0.01
    """The share of conversations kept for validation."""


class SandboxBlock(Block):
    isolation: Annotated[Literal["kernel", "none"], Operational] = "kernel"
    """`none` runs generated code with your own rights."""
    cpu_seconds: Positive = 3.0
    memory_mb: Annotated[Count, Field(ge=64)] = 512
    workers: Annotated[Count | None, Operational] = None
    """Programs graded at once. The default is one for each core."""


class RlBlock(StageBlock):
    mode: ClassVar[str] = "rl"

    dataset: DatasetBlock
    batches: Annotated[Count, Operational] = 200
    """Raising it continues a finished run."""
    groups: Count = 32
    """Problems in a batch."""
    group_size: Annotated[Count, Field(ge=2)] = 8
    """Samples of each problem."""
    max_lag: Whole = 2
    """How many versions the sampler may be behind the trainer. 0 is on-policy."""
    max_new_tokens: Count = 256
    temperature: Positive = 1.0
    learning_rate: Positive = 1e-6
    holdout: Holdout = 0.05
    """The share of problems kept to measure the pass rate."""
    eval_problems: Count = 256
    """The most held-out problems to measure."""
    patience: Annotated[Count, Operational] = 20
    """Batches in a row without any advantage, after which the run stops."""
    sandbox: SandboxBlock = SandboxBlock()


class Recipe(Block):
    name: Name
    store: Location = "tokenloom-store"
    """A folder, or s3://bucket/prefix."""
    seed: Whole = 0
    """Seeds the weights, the order of SFT and RL, and sampling. The mixture has its own."""
    mixture: MixtureBlock | None = None
    model: ModelBlock = ModelBlock()
    pretrain: PretrainBlock | None = None
    sft: SftBlock | None = None
    rl: RlBlock | None = None

    @property
    def stages(self) -> tuple[str, ...]:
        return tuple(stage for stage in STAGES if getattr(self, stage))

    @property
    def mixture_name(self) -> str:
        return (self.mixture and self.mixture.name) or self.name

    def start_of(self, stage: str) -> tuple[str, str] | None:
        """The run and stage whose model `stage` starts from, or None for fresh weights."""
        if start := getattr(self, stage).start:
            run, before = start.split("/")
            return run, before
        earlier = [before for before in self.stages[: self.stages.index(stage)] if before != "mixture"]
        return (self.name, earlier[-1]) if earlier else None

    @field_validator("store")
    @classmethod
    def _folder_or_bucket(cls, store: Any) -> Any:
        if "://" in store and ((url := urlsplit(store)).scheme not in ("s3", "file") or "@" in url.netloc):
            raise ValueError("should be a folder or s3://bucket/prefix, with credentials in the environment")
        return store

    @model_validator(mode="after")
    def _stages_connect(self) -> Self:
        if not self.stages:
            raise ValueError(f"has no stage. Add one of {', '.join(STAGES)}")
        if self.pretrain and not self.mixture:
            raise ValueError("has `pretrain` but no `mixture` to train on. Add one")
        for stage in (stage for stage in self.stages if stage != "mixture"):
            start = self.start_of(stage)
            if start is None and stage != "pretrain":
                raise ValueError(
                    f"gives `{stage}` no model to start from. Add `pretrain`, or `{stage}.from: RUN/STAGE`"
                )
            if start and start[0] == self.name and STAGES.index(start[1]) >= STAGES.index(stage):
                raise ValueError(f"starts `{stage}` from {'/'.join(start)}, which is not before it. Name another run")
        return self
