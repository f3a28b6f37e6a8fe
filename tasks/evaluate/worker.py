"""The worker process that holds the model that answers. It is apart from the rest, which must not import torch."""

import math
import statistics
from collections.abc import Sequence
from itertools import compress

import torch

from tokenloom.configs.evaluate import SamplingBlock
from tokenloom.tasks.common.resources import cores
from tokenloom.tasks.common.workers import WorkerInfo
from tokenloom.tasks.data.tokenizer import Vocabulary
from tokenloom.tasks.model.config import ModelConfig
from tokenloom.tasks.model.decoder import summed_loss
from tokenloom.tasks.model.devices import choose_device, describe, sampling_precision
from tokenloom.tasks.model.memory import ENOUGH_SAMPLES, SamplingMemory
from tokenloom.tasks.model.sampler import DecoderSampler
from tokenloom.tasks.model.samples import Passage, Request, Sample, Sampling
from tokenloom.tasks.model.sources import ModelSource
from tokenloom.tasks.model.weights import read_decoder
from tokenloom.tasks.train.distributed import Ranks

_LOSS_TOKENS = 512


class Worker:
    def __init__(
        self,
        source: ModelSource,
        config: ModelConfig,
        tokenizer: bytes,
        block: SamplingBlock,
        stage: str,
        worker: WorkerInfo,
    ) -> None:
        threads = block.threads or (max(1, cores() // worker.world_size) if worker.world_size > 1 else None)
        device = choose_device(block.device, threads, worker.rank)
        self._ranks = Ranks(device, worker.rank, worker.world_size)
        dtype = sampling_precision(block.precision, device)
        self._model = read_decoder(source, config).place_for_sampling(device, dtype)
        work = SamplingMemory(stage, config, 1, 1, block.micro_rows)
        place = describe(device, dtype, block.memory_gb, worker.world_size)
        self._sampler = DecoderSampler(self._model, Vocabulary(tokenizer).decode, work=work, device=place)

    def enough_rows(self) -> int:
        return ENOUGH_SAMPLES[self._model.device.type]

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        """A far longer prompt than the others runs apart, since every row of the KV cache is as long as the longest."""
        own = requests[self._ranks.share_of(len(requests))]
        usual = statistics.median([len(each.prompt) for each in own] or [0]) + sampling.max_new_tokens
        is_long = [len(each.prompt) > 2 * usual for each in own]
        drawn = {
            kind: iter(self._sampler.sample(list(compress(own, (each == kind for each in is_long))), sampling))
            for kind in (False, True)
        }
        return [next(drawn[kind]) for kind in is_long]

    @torch.no_grad()
    def bits(self, passages: Sequence[Passage]) -> float:
        """Returns the bits that it takes to encode the measured ids of all passages."""
        model, nats = self._model, 0.0
        for passage in passages:
            ids = torch.tensor(passage.ids, device=model.device)
            hidden = model(ids[None, :-1], torch.arange(len(ids) - 1, device=model.device)[None])[0]
            nats += float(summed_loss(hidden[passage.start - 1 :], model.head, ids[passage.start :], _LOSS_TOKENS)[0])
        return nats / math.log(2)
