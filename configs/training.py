"""The recipe's blocks for the model and for the supervised stages: pretraining, SFT and the two vision stages."""

import math
import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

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
)

DEFAULT_ENCODER = "google/siglip-base-patch16-224"
SLURM = "slurm"
REPLAY = "replay"
"""The name under which a tuning stage counts and measures its plain text."""


def _host_and_port(value: str) -> str:
    if value == SLURM:
        return value
    if not re.fullmatch(r"[\w.-]+:\d{1,5}", value):
        raise ValueError("should be HOST:PORT, such as node-0:29500")
    return value


Endpoint = Annotated[str, AfterValidator(_host_and_port)]
ChatTemplateName = Literal["own", "chatml"]


class ModelBlock(Block):
    load: Annotated[Location | None, Operational] = None
    """A Llama, Qwen2 or Qwen3 model to start from: a Hugging Face folder, or an id on the Hub."""
    revision: Annotated[Location | None, Operational] = None
    """A branch, tag or commit of the model on the Hub."""
    layers: Count = 12
    """The decoder's layers."""
    width: Count = 768
    """The size of a hidden state."""
    heads: Count = 12
    """Attention heads in a layer."""
    kv_heads: Count | None = None
    """Key and value heads. The default is `heads`."""
    ffn_width: Count | None = None
    """The default is 8/3 of `width`, rounded up to a multiple of 64."""
    rope_theta: Positive = 10_000.0
    """The base of the rotary positions."""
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
    """Another run's model to start from, as RUN/STAGE. In RUN, {latest} is the latest finished run's date."""
    grad_clip: Positive = 1.0
    """The largest gradient norm."""
    device: Annotated[Device, Operational] = "auto"
    """auto, cpu, cuda or cuda:N."""
    threads: Annotated[Count | None, Operational] = None
    """CPU threads of each process. The default shares the cores among the stage's processes."""
    micro_rows: Annotated[Count | None, Operational] = None
    """Rows in one forward pass. Gradients accumulate over the step. The default is what fits."""
    activation_checkpointing: Annotated[bool | None, Operational] = None
    """Compute each layer again in the backward pass, to save memory. By default, only if one row needs that."""
    memory_gb: Annotated[Positive | None, Operational] = None
    """The memory of each device that the stage may use, in GiB. The default is all of it."""
    compile: Annotated[bool | None, Operational] = None
    """The default compiles on an Ampere or newer GPU, and long supervised runs on a CPU, if there is a compiler."""
    deterministic: Annotated[bool, Operational] = False
    """Use only GPU kernels that repeat bit for bit. Those of a CPU always do."""
    wandb: Annotated[Location | None, Operational] = None
    """A Weights & Biases project that also gets the metrics."""


class SupervisedBlock(StageBlock):
    optimizer: Literal["adamw", "muon"] | None = None
    """`muon` updates the layers' matrices with Muon, and the rest with AdamW. It is the default for a new model."""
    learning_rate: Positive | None = None
    """The peak learning rate. The default follows from the model's width, and is lower for a trained model."""
    embedding_scale: Positive | None = None
    """The embeddings' learning rate, as a multiple of `learning_rate`. The default follows from the model."""
    warmup: Rate = 0.01
    """The share of steps over which the learning rate rises."""
    schedule: Literal["cosine", "wsd"] = "cosine"
    """After the warm-up: a cosine to a tenth, or a stable phase and then a linear decay to zero."""
    decay: Rate = 0.7
    """The share of steps in the decay of `wsd`."""
    weight_decay: Rate = 0.1
    """The weight decay of the matrices. Norms and biases have none."""
    checkpoint_every: Annotated[Count, Operational] = 1000
    """Steps between checkpoints."""
    keep_checkpoints: Annotated[Count, Field(ge=2), Operational] = 2
    """How many of the newest are kept."""
    keep_every: Annotated[Count | None, Operational] = None
    """Also keep a checkpoint of every so many steps for good, to branch from."""
    eval_every: Annotated[Count, Operational] = 1000
    """Steps between measurements of the held-out loss."""
    eval_rows: Annotated[Count, Operational] = 256
    """The most held-out rows to measure, for each source."""
    ranks: Annotated[Count | None, Operational] = None
    """Training processes on each node. The default is one for each GPU, or one without any."""
    parallel: Annotated[Literal["ddp", "fsdp"], Operational] = "ddp"
    """`fsdp` shards the weights, gradients and optimizer state over the ranks."""
    precision: Annotated[Literal["auto", "bf16", "fp32"], Operational] = "auto"
    """Of the activations. `auto` is bf16 where that is faster. The weights are always fp32."""
    attention: Annotated[Literal["auto", "plain"], Operational] = "auto"
    """`plain` uses a mask in place of the variable-length kernel."""
    peak_tflops: Annotated[Positive | None, Operational] = None
    """One device's peak, for MFU. It is known for the A100, H100 and H200."""
    nodes: Annotated[Count, Operational] = 1
    """Machines that train together."""
    node_rank: Annotated[Whole, Operational] = 0
    """This node's number, from 0."""
    rendezvous: Annotated[Endpoint | None, Operational] = None
    """Where the nodes meet: an address of node 0 and a free port, or `slurm` to take all three from srun."""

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
    """Rows in a step, over all ranks. The default follows from the run's tokens."""
    schedule: Literal["cosine", "wsd"] = "wsd"
    """After the warm-up: a cosine to a tenth, or a stable phase and then a linear decay to zero."""
    weight_decay: Rate = 0.2
    """The weight decay of the matrices. Norms and biases have none."""
    stop_after_tokens: Count | None = None
    """End with the step that reaches so many tokens. The schedule spans only those steps."""
    from_step: Count | None = None
    """Branch from this checkpoint of `from`, with its optimizer state, and not from the finished model."""
    read_ahead: Annotated[Count, Operational] = 2
    """Shards that each rank fetches before it needs them."""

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
    """Where the plain text is."""
    kind: Literal["text", "file", "repository"] = "text"
    """Whether a record is a text, a file of code, or a repository of which each file is one."""
    share: Annotated[Rate, Field(gt=0, lt=1)] = 0.1
    """Its share of an epoch's tokens."""


class SftBlock(SupervisedBlock):
    mode: ClassVar[str] = "sft"

    dataset: DatasetBlock
    """Where the conversations are."""
    kept_out: KeptOut = {}  # noqa: RUF012
    decontaminate: bool | None = None
    """Leave out conversations that hold a problem of `evaluate.sets`. The default is on if the recipe has any."""
    secrets: bool = True
    """Leave out conversations and replayed texts that hold a credential, such as a key or a password."""
    epochs: Count = 2
    """Passes over them."""
    max_steps: Count | None = None
    """End after so many steps, if the epochs have more. The schedule spans only those steps."""
    replay: ReplayBlock | None = None
    """Plain text to train on beside the conversations, so that the model forgets less."""
    seq_len: Count | None = None
    """Tokens in a packed row, up to the model's context. The default is 4,096, or more if a conversation needs it."""
    overlong: Literal["drop", "cut"] | None = None
    """Whether a conversation longer than a row is left out, or keeps its start. Unset, up to a tenth are left out."""
    chat_template: ChatTemplateName = "own"
    """`own` keeps the starting model's template, if it has one."""
    template_may_omit: bool = False
    """Go on and count it, if the template leaves out reasoning or other text of a conversation. Calls never may be."""
    batch_rows: Count = 32
    """Rows in a step, over all ranks."""
    holdout: Holdout = 0.01
    """The share of conversations kept for validation."""

    @model_validator(mode="after")
    def _replay_can_be_trained(self) -> Self:
        if self.replay and self.mode == "vlm":
            raise ValueError("has `replay`, which cannot train the projector. Move it to `vlm_sft`")
        if self.replay and REPLAY in (self.dataset.mix or {}):
            raise ValueError(f"has `replay`, and a set named {REPLAY} in `dataset.mix`. Give that set another name")
        return self


class VisionBlock(SftBlock):
    encoder: Annotated[Location | None, Operational] = None
    """A SigLIP, CLIP, ViT or DINOv2 model, for a starting model without one: a folder, or an id on the Hub."""
    image_size: Annotated[Count, Field(le=1024)] | None = None
    """The side to which images are scaled. The default is the encoder's own, and only DINOv2 takes another."""


class VlmBlock(VisionBlock):
    """Trains the projector alone."""

    mode: ClassVar[str] = "vlm"

    epochs: Count = 1
    """Passes over them."""
    learning_rate: Positive = 1e-3
    """The peak learning rate of the projector."""
    weight_decay: Rate = 0.0
    """The weight decay of the projector's matrices."""


class VlmSftBlock(VisionBlock):
    """Trains the projector and the decoder."""

    mode: ClassVar[str] = "vlm_sft"

    train_encoder: bool = False
    """Train the vision encoder too."""
