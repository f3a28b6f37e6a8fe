"""The recipe's blocks for the model and for the supervised stages: pretraining, SFT and the two vision stages."""

import math
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tokenloom.configs.blocks import (
    EDITION,
    Block,
    Count,
    DatasetBlock,
    Device,
    Edition,
    Holdout,
    KeptOut,
    Location,
    Operational,
    Positive,
    Rate,
    SingleSet,
    StageOfRun,
    Whole,
    matching,
)

DEFAULT_ENCODER = "google/siglip-base-patch16-224"
SLURM = "slurm"
REPLAY = "replay"
"""The name under which a tuning stage counts and measures its plain text."""


Endpoint = Annotated[str, matching(rf"{SLURM}|[\w.-]+:\d{{1,5}}", "HOST:PORT, such as node-0:29500")]
ChatTemplateName = Literal["own", "chatml"]


class ModelBlock(Block):
    load: Annotated[Location | None, Operational] = None
    """Start from this Llama, Qwen2 or Qwen3 model: a Hugging Face folder, or an id on the Hub."""
    revision: Annotated[Location | None, Operational] = None
    """Load this branch, tag or commit of the model on the Hub."""
    layers: Count = 12
    """The decoder has this many layers."""
    width: Count = 768
    """A hidden state has this many dimensions."""
    heads: Count = 12
    """Each layer has this many attention heads."""
    kv_heads: Count | None = None
    """Each layer has this many key and value heads. The default is `heads`."""
    ffn_width: Count | None = None
    """The feed-forward layers have this width. The default is 8/3 of `width`, rounded up to a multiple of 64."""
    rope_theta: Positive = 10_000.0
    """The rotary position embeddings (RoPE) have this base."""
    qk_norm: bool = True
    """Normalize queries and keys. The model is then a Qwen3 to other tools, and else a Llama."""
    tie_embeddings: bool = False
    """Use the embedding as the output layer too."""

    @model_validator(mode="after")
    def _loaded_or_shaped(self) -> Self:
        shaped = list(self.model_dump(exclude={"load", "revision"}, exclude_defaults=True))
        if self.load and shaped:
            raise ValueError(f"has `load` and `{shaped[0]}`, but a loaded model brings its own shape. Remove one")
        if self.revision and not self.load:
            raise ValueError("takes `revision` only with `load`")
        return self

    @model_validator(mode="after")
    def _heads_divide(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"has width {self.width} and {self.heads} heads. Make `width` a multiple of twice `heads`")
        if self.kv_heads and self.heads % self.kv_heads:
            raise ValueError(f"has {self.heads} heads and {self.kv_heads} kv_heads. Make `kv_heads` divide `heads`")
        return self


class StageBlock(Block):
    uses_seed = True

    edition: Edition = EDITION
    start: Annotated[StageOfRun | None, Operational] = Field(None, alias="from")
    """Start from another run's model, given as RUN/STAGE. In RUN, {latest} is the latest finished run's date."""
    grad_clip: Positive = 1.0
    """The gradient is clipped to this norm."""
    device: Annotated[Device, Operational] = "auto"
    """The stage trains on this device: auto, cpu, cuda or cuda:N."""
    threads: Annotated[Count | None, Operational] = None
    """Each process has this many CPU threads. The default shares the cores among the stage's processes."""
    micro_rows: Annotated[Count | None, Operational] = None
    """One forward pass has this many rows, and gradients accumulate over the step. The default is what fits."""
    activation_checkpointing: Annotated[bool | None, Operational] = None
    """Compute each layer again in the backward pass, to save memory. The default does so only if one row needs it."""
    memory_gb: Annotated[Positive | None, Operational] = None
    """The stage may use this many GiB of each device's memory. The default is all of it."""
    compile: Annotated[bool | None, Operational] = None
    """Use torch.compile. The default does on an Ampere or newer GPU, and for long supervised runs on a CPU."""
    deterministic: Annotated[bool, Operational] = False
    """Use only GPU kernels that repeat bit for bit. Those of a CPU always do."""
    wandb: Annotated[Location | None, Operational] = None
    """Also send the metrics to this Weights & Biases project."""


class SupervisedBlock(StageBlock):
    optimizer: Literal["adamw", "muon"] | None = None
    """`muon` updates the layers' matrices with Muon, and the rest with AdamW. It is the default for a new model."""
    learning_rate: Positive | None = None
    """The learning rate peaks at this value. The default follows the model's width, and is lower for a trained one."""
    embedding_scale: Positive | None = None
    """The embeddings learn at this multiple of `learning_rate`. The default follows from the model."""
    warmup: Rate = 0.01
    """The learning rate rises over this share of the steps."""
    schedule: Literal["cosine", "wsd"] = "cosine"
    """After the warm-up, `cosine` lowers the learning rate to a tenth. `wsd` holds it, and then lowers it to zero."""
    decay: Rate = 0.7
    """The schedule `wsd` lowers the learning rate linearly over this share of the steps."""
    weight_decay: Rate = 0.1
    """The matrices have this weight decay. Norms and biases have none."""
    checkpoint_every: Annotated[Count, Operational] = 1000
    """Write a checkpoint every so many steps."""
    keep_checkpoints: Annotated[Count, Field(ge=2), Operational] = 2
    """Keep this many of the newest checkpoints."""
    keep_every: Annotated[Count | None, Operational] = None
    """Also keep a checkpoint of every so many steps for good, to branch from."""
    eval_every: Annotated[Count, Operational] = 1000
    """Measure the held-out loss every so many steps."""
    eval_rows: Annotated[Count, Operational] = 256
    """Measure the held-out loss on at most this many rows of each source."""
    ranks: Annotated[Count | None, Operational] = None
    """Each node runs this many training processes. The default is one for each GPU, or one without any."""
    parallel: Annotated[Literal["ddp", "fsdp"], Operational] = "ddp"
    """`ddp` keeps the whole model on each rank. `fsdp` shards the weights, gradients and optimizer state."""
    precision: Annotated[Literal["auto", "bf16", "fp32"], Operational] = "auto"
    """Activations have this precision, and weights are always fp32. `auto` is bf16 where that is faster."""
    attention: Annotated[Literal["auto", "plain"], Operational] = "auto"
    """`plain` computes attention with a mask, in place of the variable-length kernel."""
    peak_tflops: Annotated[Positive | None, Operational] = None
    """MFU is reported against this peak TFLOPS of one device. It is known for the A100, H100 and H200."""
    nodes: Annotated[Count, Operational] = 1
    """This many machines train together."""
    node_rank: Annotated[Whole, Operational] = 0
    """This machine has this number among the nodes, from 0."""
    rendezvous: Annotated[Endpoint | None, Operational] = None
    """The nodes meet at this HOST:PORT of node 0. `slurm` takes it, `nodes` and `node_rank` from srun."""

    @property
    def leads(self) -> bool:
        """Whether this node is the one that writes to the store."""
        return self.node_rank == 0

    @model_validator(mode="after")
    def _nodes_can_meet(self) -> Self:
        if self.node_rank >= self.nodes:
            raise ValueError(f"has node_rank {self.node_rank}, and nodes is {self.nodes}. Number the nodes from 0")
        if self.nodes > 1 and not self.rendezvous:
            raise ValueError(f"has {self.nodes} nodes but no `rendezvous`. Set it to HOST:PORT of node 0")
        return self


class PretrainBlock(SupervisedBlock):
    batch_rows: Count | None = None
    """A step has this many rows, over all ranks. The default follows from the run's tokens."""
    schedule: Literal["cosine", "wsd"] = "wsd"
    """After the warm-up, `cosine` lowers the learning rate to a tenth. `wsd` holds it, and then lowers it to zero."""
    weight_decay: Rate = 0.2
    """The matrices have this weight decay. Norms and biases have none."""
    stop_after_tokens: Count | None = None
    """End with the step that reaches so many tokens. The schedule spans only those steps."""
    from_step: Count | None = None
    """Branch from this checkpoint of `from`, with its optimizer state, and not from the finished model."""
    read_ahead: Annotated[Count, Operational] = 2
    """Each rank fetches this many shards before it needs them."""

    def steps(self, rows: int, seq_len: int) -> int:
        """Returns the steps of a run on a mixture of so many rows."""
        assert self.batch_rows
        if self.stop_after_tokens:
            rows = min(rows, math.ceil(self.stop_after_tokens / seq_len))
        return math.ceil(rows / self.batch_rows)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.from_step and not (self.start or "").endswith(("/pretrain", "/sft")):
            raise ValueError("has `from_step`, which needs `from: RUN/pretrain` or `from: RUN/sft`")
        return self


class ReplayBlock(Block):
    dataset: SingleSet
    """The plain text to replay comes from this data set."""
    kind: Literal["text", "file", "repository"] = "text"
    """A replayed record is one `text`, one `file` of code, or a `repository` of which each file is a text."""
    share: Annotated[Rate, Field(gt=0, lt=1)] = 0.1
    """The replayed text has this share of an epoch's tokens."""


class SftBlock(SupervisedBlock):
    mode: ClassVar[str] = "sft"

    dataset: DatasetBlock
    """The stage trains on the conversations of this data set."""
    kept_out: KeptOut = {}  # noqa: RUF012
    decontaminate: bool | None = None
    """Leave out conversations that hold a problem of `evaluate.sets`. The default is on if the recipe has any."""
    secrets: bool = True
    """Leave out conversations and replayed texts that hold a credential, such as a key or a password."""
    epochs: Count = 2
    """The stage makes this many passes over its conversations."""
    max_steps: Count | None = None
    """End after so many steps, if the epochs have more. The schedule spans only those steps."""
    replay: ReplayBlock | None = None
    """Train on this plain text beside the conversations, so that the model forgets less."""
    seq_len: Count | None = None
    """A packed row has this many tokens. The default is 4,096, or more if needed, up to the model's context."""
    overlong: Literal["drop", "cut"] | None = None
    """Leave out (`drop`) or `cut` a conversation that is longer than a row. Unset, up to a tenth are left out."""
    chat_template: ChatTemplateName = "own"
    """`own` keeps the starting model's chat template, if it has one, and `chatml` replaces it."""
    template_may_omit: bool = False
    """Let the chat template leave out reasoning or other text, and count that. A lost tool call is still an error."""
    batch_rows: Count = 32
    """A step has this many rows, over all ranks."""
    holdout: Holdout = 0.01
    """This share of the conversations is held out for validation."""

    @model_validator(mode="after")
    def _replay_can_be_trained(self) -> Self:
        if self.replay and self.mode == "vlm":
            raise ValueError("has `replay`, which cannot train the projector. Move it to `vlm_sft`")
        if self.replay and REPLAY in (self.dataset.mix or {}):
            raise ValueError(f"has `replay`, and a set named {REPLAY} in `dataset.mix`. Give that set another name")
        return self


class VisionBlock(SftBlock):
    encoder: Annotated[Location | None, Operational] = None
    """Give a text model this SigLIP, CLIP, ViT or DINOv2 vision encoder: a folder, or an id on the Hub."""
    image_size: Annotated[Count, Field(le=1024)] | None = None
    """Images are scaled to this side in pixels. The default is the encoder's own, and only DINOv2 takes another."""


class VlmBlock(VisionBlock):
    """Trains the projector alone."""

    mode: ClassVar[str] = "vlm"

    epochs: Count = 1
    """The stage makes this many passes over its captions."""
    learning_rate: Positive = 1e-3
    """The projector's learning rate peaks at this value."""
    weight_decay: Rate = 0.0
    """The projector's matrices have this weight decay."""


class VlmSftBlock(VisionBlock):
    """Trains the projector and the decoder."""

    mode: ClassVar[str] = "vlm_sft"

    train_encoder: bool = False
    """Train the vision encoder too."""
