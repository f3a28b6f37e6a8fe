"""Samples from a decoder with continuous batching: new samples take the rows of the KV cache that finished ones leave.

On a CPU, samples of one prompt share a row for as long as they agree, and each token is looked at as it is drawn. On a
GPU rows are cheap and waiting is not, so each sample has its own row, and the host looks only after several tokens.
Which samples run together follows from the requests and the device's total memory alone, so a call repeats.

Shapes: R rows, M the most samples in a row, V the vocabulary.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom.storage.arrays import Indexes
from tokenloom.tasks.common.splitmix import uniforms
from tokenloom.tasks.model.cache import TOKEN_STEP, KVCache, padded_rows
from tokenloom.tasks.model.config import round_up
from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.devices import describe
from tokenloom.tasks.model.memory import Device, SamplingMemory
from tokenloom.tasks.model.samples import Request, Sample, Sampling

Decode = Callable[[Sequence[int]], str]

_STEPS_AT_ONCE = 8  # with fixed shapes. A sample that ends within them wastes its row for the rest.
_REFILL_SHARE = 1 / 8  # of the rows, which must be free before a pass over new prompts is worth it


class DecoderSampler:
    """Draws samples. It takes the model over, and rounds its weights to its precision. Stop strings need `decode`.

    `work` and `device` say how many samples may run at once. By default the sampler has the model's device to itself.
    """

    def __init__(
        self,
        model: Decoder,
        decode: Decode | None = None,
        fixed_shapes: bool | None = None,
        work: SamplingMemory | None = None,
        device: Device | None = None,
    ) -> None:
        self._model, self._decode = model.place_for_sampling(model.device, model.precision), decode
        self._fixed = model.device.type == "cuda" if fixed_shapes is None else fixed_shapes
        self._work = work or SamplingMemory("sampling", model.config, 1, 1)
        self._device = device or describe(model.device, model.precision)
        self._cache: KVCache | None = None

    @torch.inference_mode()
    def sample(
        self, requests: Sequence[Request], sampling: Sampling, image_embeds: Tensor | None = None
    ) -> list[list[Sample]]:
        """Returns each request's samples. Prompts with images need the `image_embeds` of `embed_images`."""
        if not requests:
            return []
        steps = _STEPS_AT_ONCE if self._fixed else 1
        tokens = max(len(each.prompt) for each in requests) + round_up(sampling.max_new_tokens, steps)
        tokens = round_up(tokens, TOKEN_STEP) if self._fixed else tokens
        drafts = _Drafts(requests, sampling, _Stops(sampling, self._decode), steps)
        rows = self._rows_for(len(drafts.lengths), tokens)
        batch = _Batch(self._cache_for(rows, tokens), drafts, rows, steps, image_embeds)
        while batch.refill():
            batch.advance(sampling)
        return drafts.finish(self._model.version)

    def _rows_for(self, samples: int, tokens: int) -> int:
        """Returns how many samples run at once. With fixed shapes, their padding must fit too."""
        wanted = padded_rows(samples) if self._fixed else samples
        rows = replace(self._work, tokens=tokens, samples=wanted).fit(self._device).rows
        while self._fixed and padded_rows(rows) > rows:
            rows -= 1
        return rows

    def _cache_for(self, rows: int, tokens: int) -> KVCache:
        """Returns a cache that is large enough. Its memory and graphs are kept from call to call, if they can be."""
        if self._cache and (self._cache.rows < rows or self._cache.tokens < tokens):
            both = max(rows, self._cache.rows), max(tokens, self._cache.tokens)
            rows, tokens = both if self._rows_for(*both) == both[0] else (rows, tokens)
            self._cache = None  # freed before the next is made
        self._cache = self._cache or KVCache(self._model, rows, tokens, self._fixed)
        return self._cache


class _Stops:
    """Tells whether a sample ends with its last id. Its text is decoded only if that id could end a stop string."""

    def __init__(self, sampling: Sampling, decode: Decode | None) -> None:
        self._sampling, self._decode = sampling, decode
        self._last_letters = {stop[-1] for stop in sampling.stop} | {"\N{REPLACEMENT CHARACTER}"}  # part of any letter
        # An id is at least a byte. One more is taken, since a decoder may drop a leading space.
        self._tail = 1 + max((len(stop.encode()) for stop in sampling.stop), default=0)
        self._may_end = cache(self._could_end_a_string)

    def suspects(self, ids: Indexes) -> NDArray[np.bool_]:
        """Returns which of the ids may end a sample."""
        strings = filter(self._may_end, np.unique(ids).tolist()) if self._sampling.stop else ()
        return np.isin(ids, [*self._sampling.stop_ids, *strings])

    def ends(self, ids: Indexes) -> bool:
        if ids[-1] in self._sampling.stop_ids:
            return True
        assert self._decode
        tail = self._decode(ids[-self._tail :].tolist())
        return any(stop in tail for stop in self._sampling.stop)

    def _could_end_a_string(self, token: int) -> bool:
        assert self._decode
        return not self._last_letters.isdisjoint(self._decode([token, token]))  # the second keeps its leading space


class _Drafts:
    """All samples of a call, by number. Each draws on its own seed, so no neighbour changes its randomness."""

    def __init__(self, requests: Sequence[Request], sampling: Sampling, stops: _Stops, steps: int) -> None:
        self.requests, self._limit, self._stops = requests, sampling.max_new_tokens, stops
        self.request_of = np.repeat(np.arange(len(requests)), [len(each.seeds) for each in requests])
        self.prompt_tokens = np.array([len(each.prompt) for each in requests])[self.request_of]
        self.uniforms = np.stack([uniforms(self._limit + steps, seed) for each in requests for seed in each.seeds])
        self.ids = np.zeros(self.uniforms.shape, np.int64)
        self.logprobs, self.nucleus = np.zeros((2, *self.uniforms.shape))
        self.lengths, self.stopped = np.zeros(len(self.ids), np.int64), np.zeros(len(self.ids), np.bool_)

    def extend(self, numbers: Indexes, drawn: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Adds ids, log-probabilities and nucleus, [3, samples, steps], up to a sample's end. Returns which go on."""
        places = self.lengths[numbers, None] + np.arange(drawn.shape[2])
        for values, new in zip((self.ids, self.logprobs, self.nucleus), drawn, strict=True):
            values[numbers[:, None], places] = new
        self.lengths[numbers] = np.minimum(places[:, -1] + 1, self._limit)
        for at, step in np.argwhere(self._stops.suspects(drawn[0].astype(np.int64))).tolist():
            number, length = numbers[at], places[at, step] + 1
            if length <= self.lengths[number] and self._stops.ends(self.ids[number, :length]):
                self.lengths[number], self.stopped[number] = length, True
        return ~self.stopped[numbers] & (self.lengths[numbers] < self._limit)

    def finish(self, version: int) -> list[list[Sample]]:
        groups: list[list[Sample]] = [[] for _ in self.requests]
        for number, (request, length) in enumerate(zip(self.request_of, self.lengths, strict=True)):
            ids, logprobs, nucleus = (
                tuple(each[number, :length].tolist()) for each in (self.ids, self.logprobs, self.nucleus)
            )
            groups[request].append(Sample(ids, logprobs, nucleus, version, bool(self.stopped[number])))
        return groups


class _Batch:
    """The samples that are running, each with its row of the cache, and the logits that follow each row.

    The rows have no gaps. No more samples run than there are rows, so those that share one can always part.
    """

    def __init__(self, kv_cache: KVCache, drafts: _Drafts, rows: int, steps: int, image_embeds: Tensor | None) -> None:
        self._cache, self._drafts, self._capacity, self._steps = kv_cache, drafts, rows, steps
        self._image_embeds = image_embeds
        groups = np.split(np.arange(len(drafts.lengths)), np.flatnonzero(np.diff(drafts.request_of)) + 1)
        self._waiting = deque(group[first : first + rows] for group in groups for first in range(0, len(group), rows))
        self._running, self._row_of = np.zeros((2, 0), np.int64)
        self._logits: list[Tensor] = []

    def refill(self) -> bool:
        """Starts the waiting groups that there is room for. Returns whether any sample is running."""
        free, groups = self._capacity - len(self._running), []
        if free >= _REFILL_SHARE * self._capacity:
            while self._waiting and len(self._waiting[0]) <= free:
                groups.append(self._waiting.popleft())
                free -= len(groups[-1])
        if groups:
            drafts, first_row, new = self._drafts, sum(map(len, self._logits)), np.concatenate(groups)
            groups = groups if self._steps == 1 else list(new[:, None])
            prompts = [drafts.requests[drafts.request_of[group[0]]].prompt for group in groups]
            self._logits.append(self._cache.start(prompts, first_row, self._image_embeds))
            rows = first_row + np.repeat(np.arange(len(groups)), list(map(len, groups)))
            self._running, self._row_of = np.append(self._running, new), np.append(self._row_of, rows)
        return len(self._running) > 0

    def advance(self, sampling: Sampling) -> None:
        """Adds ids to every sample, and keeps those that go on."""
        drafts, logits = self._drafts, torch.cat(self._logits) if len(self._logits) > 1 else self._logits[0]
        order = np.argsort(self._row_of, kind="stable")
        running, rows = self._running[order], self._row_of[order]
        columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
        chances, positions = np.zeros((len(logits), columns.max() + 1, self._steps)), np.zeros(len(logits), np.int64)
        chances[rows, columns] = drafts.uniforms[running[:, None], drafts.lengths[running, None] + range(self._steps)]
        positions[rows] = drafts.prompt_tokens[running] + drafts.lengths[running]
        self._logits = []

        drawn = self._draw_ahead(logits, chances, positions, sampling)[:, rows, columns]
        goes_on = drafts.extend(running, drawn)
        self._running = running[goes_on]
        self._branch(rows[goes_on], drawn[0, goes_on, -1].astype(np.int64), positions + self._steps - 1, logits)

    def _draw_ahead(
        self, logits: Tensor, chances: NDArray[np.float64], positions: Indexes, sampling: Sampling
    ) -> NDArray[np.float64]:
        """Draws each row's next ids, and waits for the device only then. Returns [3, R, M, steps]."""
        on_device, first = (torch.from_numpy(each).to(logits.device) for each in (chances, positions))
        drawn = [_draw(logits, on_device[..., 0].contiguous(), sampling)]
        for step in range(1, self._steps):
            logits = self._cache.step(drawn[-1][0, :, 0].long(), first + step - 1, int(positions.max()) + step)
            drawn.append(_draw(logits, on_device[..., step].contiguous(), sampling))
        return torch.stack(drawn, -1).cpu().numpy()

    def _branch(self, rows: Indexes, ids: Indexes, positions: Indexes, like: Tensor) -> None:
        """Gives each distinct pair of a row and its next id a row, which stays in place if it can, and steps them."""
        branches, branch_of = np.unique(rows * like.size(1) + ids, return_inverse=True)
        sources, tokens = np.divmod(branches, like.size(1))
        moves = (np.diff(sources, prepend=-1) == 0) | (sources >= len(branches))
        targets = sources.copy()
        targets[moves] = np.setdiff1d(np.arange(len(branches)), sources)
        for source, target in zip(sources[moves].tolist(), targets[moves].tolist(), strict=True):
            self._cache.copy(source, target, int(positions[source]))
        self._row_of = targets[branch_of]
        if len(branches):
            inputs = np.stack([tokens, positions[sources]])[:, np.argsort(targets)]
            next_ids, places = torch.from_numpy(inputs).to(like.device)
            self._logits = [self._cache.step(next_ids, places, int(inputs[1].max()) + 1)]


def _draw(logits: Tensor, chances: Tensor, sampling: Sampling) -> Tensor:
    """Samples by inverting each row's distribution, [R, V], at its uniform numbers, [R, M].

    Returns, as [3, R, M] in fp64, the ids, their log-probabilities, and the log of the probability that top-p kept.
    """
    drawn = chances.new_zeros(3, *chances.shape)
    if sampling.temperature == 0:
        drawn[0] = logits.argmax(-1, keepdim=True)
        return drawn
    logprobs = logits.div_(sampling.temperature).log_softmax(-1)
    probabilities = torch.exp(logprobs, out=logits)
    if sampling.top_p < 1:
        probabilities *= probabilities >= _top_p_threshold(probabilities, sampling.top_p)
    cdf = probabilities.cumsum(-1, dtype=torch.float64)
    ids = torch.searchsorted(cdf, chances * cdf[:, -1:], right=True).clamp(max=logits.size(-1) - 1)
    nucleus = cdf[:, -1:].log().float() if sampling.top_p < 1 else logits.new_zeros(())
    drawn[0], drawn[1], drawn[2] = ids, logprobs.gather(-1, ids) - nucleus, nucleus
    return drawn


def _top_p_threshold(probabilities: Tensor, top_p: float) -> Tensor:
    """Returns the least probability that top-p keeps, [R, 1].

    It is seldom far down, and a CPU is slow to sort them all. A GPU does that sooner than wait to hear how far it is.
    """
    size = probabilities.size(-1)
    for count in (64, 2048, size) if probabilities.is_cpu else (size,):
        top = probabilities.topk(min(count, size)).values
        short = (top.cumsum(-1, dtype=torch.float64) < top_p).sum(-1, keepdim=True)
        if count >= size or short.max() < count:
            break
    return top.gather(-1, short.clamp(max=top.size(-1) - 1))
