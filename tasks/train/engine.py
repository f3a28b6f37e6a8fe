"""One training step over all ranks: micro-batches, forward and backward under DDP or FSDP, and the optimizers.

Nothing in a step waits for the device, and nothing here touches the store. The size of a micro-batch and whether to
compile never depend on a timing, so that a run repeats bit for bit.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tokenloom.errors import TokenloomError
from tokenloom.storage.arrays import Ids, Indexes, Ragged
from tokenloom.tasks.model.attention import fast_attention_error, use_flash_attention_3
from tokenloom.tasks.model.decoder import IGNORED, Decoder, chunk_loss, summed_loss
from tokenloom.tasks.model.devices import choose_precision, describe, should_compile, use_repeatable_kernels
from tokenloom.tasks.model.internals import mark_length_dynamic
from tokenloom.tasks.model.memory import TrainingMemory, chunk_tokens
from tokenloom.tasks.train.batch import Batch
from tokenloom.tasks.train.config import ComputeConfig, OptimizerConfig
from tokenloom.tasks.train.distributed import Ranks
from tokenloom.tasks.train.optim import Optimizers

_CHECKED_STEPS = 3
_CHECKED_TOKENS = 2048  # of a row, since the plain attention holds a mask of their square


class RunSize(NamedTuple):
    """The size of a run: the rows and row length of a full step, its sources, and its steps."""

    rows: int
    seq_len: int
    sources: int = 1
    steps: int = 1
    stage: str = "pretrain"


class MicroBatch(NamedTuple):
    """Ids, positions and targets are [B, T]. `pixels` is the images end to end. `source` is one-hot, [B, sources]."""

    ids: Tensor
    positions: Tensor
    targets: Tensor
    cu_seqlens: Tensor
    pixels: Tensor
    source: Tensor

    def to(self, device: torch.device) -> "MicroBatch":
        return MicroBatch(*(each.to(device, non_blocking=True) for each in self))


@dataclass(frozen=True)
class SplitBatch:
    """This rank's micro-batches of a step, ready to be copied, and the whole step's supervised tokens by source."""

    parts: Sequence[MicroBatch]
    tokens: Indexes
    padded_tokens: int
    """The whole step's tokens, supervised or not."""


class StepMetrics(NamedTuple):
    """A whole step's summed losses and trained tokens, by source. They are the same on every rank."""

    losses: list[float]
    tokens: list[int]
    grad_norm: float
    stop: bool


class PendingMetrics:
    """A step's metrics on their way from the device.

    They travel as one tensor: each source's summed loss, each source's tokens, the stop flag, and the gradient's norm.
    """

    def __init__(self, values: Tensor) -> None:
        self._values = values.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def wait(self) -> StepMetrics:
        if self._arrived:
            self._arrived.synchronize()
        *sums, stop, norm = self._values.tolist()
        sources = len(sums) // 2
        return StepMetrics(sums[:sources], [round(tokens) for tokens in sums[sources:]], norm, stop > 0)


class Engine:
    """A model on its device, with its optimizers, ready to take steps."""

    def __init__(
        self, model: Decoder, ranks: Ranks, size: RunSize, optimizer: OptimizerConfig, compute: ComputeConfig
    ) -> None:
        if compute.deterministic:
            use_repeatable_kernels()
        device, precision = ranks.device, choose_precision(compute.precision, ranks.device)
        self.ranks, self._size, self._steps_taken = ranks, size, 0
        self._sharded = compute.parallel == "fsdp" and ranks.world_size > 1
        mine = describe(device, precision, compute.memory_gb, ranks.local_world_size)
        self.fast = compute.attention == "auto" and mine.runs_fast_attention(model.config)
        if self.fast and not compute.deterministic:
            use_flash_attention_3(device)
        flops = model.config.flops_per_token(size.seq_len) * size.seq_len * size.rows * size.steps
        self.compiled = should_compile(compute.compile, device, flops)
        mine = replace(mine, has_fast_attention=self.fast, compiles=self.compiled)

        rows = math.ceil(size.rows / ranks.world_size)
        work = TrainingMemory(
            size.stage,
            model.config,
            size.seq_len,
            rows,
            compute.micro_rows,
            compute.activation_checkpointing,
            optimizer.optimizer,
            shards=ranks.world_size if self._sharded else 1,
            encoder_parameters=sum(each.numel() for each in model.parameters()) - model.config.parameters,
            frozen_parameters=sum(each.numel() for each in model.parameters() if not each.requires_grad),
            encoder_shape=model.encoder_shape,
        )
        fits = ranks.all_gather(work.fit(mine))
        self.micro_rows = even_rows(rows, min(each.rows for each in fits))
        self.fit = work.estimate(mine, self.micro_rows, fits[ranks.rank].recomputes)

        # FSDP moves each layer as it shards it, so a model may be larger than one device.
        model.precision = precision
        self.model = model if self._sharded else model.to(device)
        if self.compiled:
            model.compile_layers()
        if self.fit.recomputes:
            model.checkpoint_activations()
        module = ModelWithLoss(model, self.fast, chunk_tokens(model.config, device.type), self.compiled)
        self._module = self._distribute(module)
        self.optimizers = Optimizers(model, optimizer, ranks)
        if ranks.world_size > 1 and not self._sharded:
            # DDP rearranges its buckets after its first pass, and that changes the order of its sums. One pass now
            # makes the first step of a resumed run round as it did in the unbroken one.
            (idle,) = self._micro_batches(Batch.of(Ragged.of([np.zeros(2, np.int32)]), 0))
            self._module(idle.to(device))[0].backward()
            model.zero_grad()

    def __str__(self) -> str:
        ranks = f"{self.ranks.world_size} ranks under {'FSDP2' if self._sharded else 'DDP'}"
        return (
            f"{ranks if self.ranks.world_size > 1 else 'one rank'} on {self.ranks.device.type}, "
            f"{str(self.model.precision).removeprefix('torch.')}, {'compiled' if self.compiled else 'not compiled'}, "
            f"{'fast' if self.fast else 'plain'} attention, {self.fit}"
        )

    def split(self, batch: Batch) -> SplitBatch:
        """Cuts this rank's rows into micro-batches. It runs on the host alone, so a thread can do it ahead of time."""
        return SplitBatch(list(self._micro_batches(batch)), batch.tokens(self._size.sources), batch.positions.size)

    def step(self, batch: SplitBatch, learning_rate: float, stop: bool = False) -> PendingMetrics:
        """Takes one optimizer step, on the mean loss of the supervised tokens of all ranks and micro-batches.

        A rank's wish to `stop` reaches all ranks with the step's metrics.
        """
        device = self.ranks.device
        if self._steps_taken < _CHECKED_STEPS and self.fast:
            self._check_attention(batch.parts[0])
        self._steps_taken += 1
        scale = self.ranks.world_size / int(batch.tokens.sum())  # DDP and FSDP take the mean over ranks
        sums = torch.zeros(2, self._size.sources, dtype=torch.float64, device=device)
        for number, on_host in enumerate(batch.parts, 1):
            part = on_host.to(device)
            with self._gradient_sync(last=number == len(batch.parts)):
                total, each = self._module(part)
                (total * scale).backward()
            by_row = torch.stack([each.sum(1), (part.targets != IGNORED).sum(1)])
            sums += (by_row[:, :, None] * part.source).sum(1)
        shared = self.ranks.all_reduce(torch.cat([sums.flatten(), sums.new_full((1,), stop)]))
        return PendingMetrics(torch.cat([shared, self.optimizers.step(learning_rate)[None]]))

    @torch.no_grad()
    def evaluate(self, batch: Batch, token_bytes: Ids) -> tuple[float, float | None]:
        """Returns the loss per token, and the bits per byte over the targets that stand for text."""
        device = self.ranks.device
        sums, sizes = torch.zeros(3, dtype=torch.float64, device=device), torch.tensor(token_bytes, device=device)
        for on_host in self._micro_batches(batch):
            part = on_host.to(device)
            total, each = self._module(part)
            size = sizes[part.targets.clamp(min=0)] * (part.targets != IGNORED)
            sums += torch.stack([total, (each * (size > 0)).sum(), size.sum()])
        if self._sharded:
            self._module.reshard()  # only a backward pass would do so by itself
        loss, text_loss, text_bytes = self.ranks.all_reduce(sums).tolist()
        bits_per_byte = text_loss / text_bytes / float(np.log(2)) if text_bytes else None
        return loss / int(batch.supervised.sum()), bits_per_byte

    def _micro_batches(self, batch: Batch) -> Iterator[MicroBatch]:
        """Yields micro-batches of one shape, so that nothing compiles twice, and as many on every rank, for FSDP."""
        mine = batch[self.ranks.share_of(len(batch))]
        for first in range(0, math.ceil(len(batch) / self.ranks.world_size), self.micro_rows):
            part = mine[first : first + self.micro_rows].padded(self.micro_rows, self._size.seq_len)
            targets = np.where(part.supervised, part.ids[:, 1:], IGNORED).astype(np.int64)
            source = part.source[:, None] == np.arange(self._size.sources)
            pixels = np.frombuffer(bytearray().join(image for row in part.images for image in row), np.uint8)
            arrays = (part.inputs, part.positions, targets, part.cu_seqlens(), pixels, source)
            yield MicroBatch(*(self._pinned(torch.from_numpy(array)) for array in arrays))

    def _pinned(self, tensor: Tensor) -> Tensor:
        if self.ranks.device.type != "cuda":
            return tensor
        with torch.cuda.device(self.ranks.device):  # a new thread would otherwise open the first GPU
            return tensor.pin_memory()

    def _distribute(self, module: nn.Module) -> Any:
        if self.ranks.world_size == 1:
            return module
        if not self._sharded:
            return DistributedDataParallel(module, forward_sync_buffers=False, gradient_as_bucket_view=True)
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(self.ranks.device.type, (self.ranks.world_size,))
        policy = MixedPrecisionPolicy(self.model.precision, torch.float32, cast_forward_inputs=False)
        for part in (*self.model.layers, module):
            fully_shard(part, mesh=mesh, mp_policy=policy)
        return module

    def _gradient_sync(self, last: bool) -> AbstractContextManager[Any]:
        """Lets DDP reduce gradients only in a step's last pass. FSDP does so in each, or it would hold them whole."""
        idle = isinstance(self._module, DistributedDataParallel) and not last
        return self._module.no_sync() if idle else nullcontext()

    def _check_attention(self, part: MicroBatch) -> None:
        """Refuses a variable-length attention kernel that disagrees with masked attention on real documents."""
        config, positions = self.model.config, part.positions[:2, :_CHECKED_TOKENS]
        cu_seqlens = torch.cat([positions.flatten(), positions.new_zeros(1)]).eq(0).nonzero()[:, 0].int()
        like = (config.heads, config.kv_heads, config.head_width)
        device, precision = self.ranks.device, self.model.precision
        error = fast_attention_error(positions.to(device), cu_seqlens.to(device), like, precision)
        if not error < (0.03 if precision == torch.bfloat16 else 1e-3):
            raise TokenloomError(
                f"The fast attention differs from the plain one by {error:.1%} on {device} with PyTorch "
                f"{torch.__version__}. Set the stage's `attention` to plain, which is slower, and report this."
            )


class ModelWithLoss(nn.Module):
    """The decoder with its loss, as one module, so that DDP and FSDP see the head being used."""

    def __init__(self, decoder: Decoder, fast: bool, chunk_tokens: int, compiled: bool = False) -> None:
        super().__init__()
        self.decoder, self.fast, self.chunk_tokens = decoder, fast, chunk_tokens
        self.chunk = torch.compile(chunk_loss, fullgraph=True, dynamic=False) if compiled else chunk_loss

    def forward(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Returns the summed loss, and each token's, [B, T]."""
        mark_length_dynamic(batch.cu_seqlens)
        decoder, cu_seqlens = self.decoder, batch.cu_seqlens if self.fast else None
        ids, image_embeds = decoder.embed_images(batch.ids, batch.pixels)
        hidden = decoder(ids, batch.positions, cu_seqlens=cu_seqlens, image_embeds=image_embeds).flatten(0, 1)
        total, each = summed_loss(hidden, decoder.head, batch.targets.flatten(), self.chunk_tokens, self.chunk)
        return total, each.view_as(batch.targets)


def even_rows(rows: int, most: int) -> int:
    """Returns the micro-batch, of `most` rows down to half that, that needs the fewest passes for the least padding."""
    sizes = range(most // 2 + 1, most + 1)
    return min(sizes, key=lambda size: (math.ceil(rows / size) * size, -size))
