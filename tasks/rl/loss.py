"""GRPO's loss, and one update with it over all of the trainer's ranks. Nothing here touches the store.

For each sampled token, from its log-probability under the `current` weights, under the `behaviour` weights that sampled
it, and under the `reference` model:

    ratio = stop_gradient(min(exp(current - behaviour), 2))
    loss  = -ratio * advantage * current + kl * ratio * (current - reference)² / 2

This is GRPO with the advantages of Dr. GRPO (no division by the standard deviation), the truncated and detached
importance ratio of CISPO in place of PPO's clipping, and DAPO's one mean over all tokens of the batch.

Shapes: T sampled tokens, of the trajectories in one pass, in the order of the nodes that predict them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.memory import chunk_tokens
from tokenloom.tasks.model.passes import Packed, Tree, packs_of, trees_of
from tokenloom.tasks.rl.admission import advantages
from tokenloom.tasks.train.distributed import Ranks
from tokenloom.tasks.train.optim import Optimizers

if TYPE_CHECKING:  # an update runs with torch and numpy alone
    from tokenloom.storage.batches import Trajectory

MAX_RATIO = 2.0


def importance_ratio(current: Tensor, behaviour: Tensor) -> Tensor:
    """Returns the weight that corrects for a token having been sampled by an older version. It has no gradient."""
    return (current.detach() - behaviour).exp().clamp(max=MAX_RATIO)


def policy_loss(current: Tensor, behaviour: Tensor, advantage: Tensor) -> Tensor:
    return -importance_ratio(current, behaviour) * advantage * current


def kl_loss(current: Tensor, behaviour: Tensor, reference: Tensor) -> Tensor:
    """Returns the k2 estimator, whose gradient over sampled tokens averages to that of KL(current ‖ reference).

    The usual k3, exp(d) - d - 1, gives the gradient of the reverse KL.
    """
    return importance_ratio(current, behaviour) * (current - reference).square() / 2


@dataclass(frozen=True)
class LearnerConfig:
    """A pass has `pass_tokens` and at most `micro_rows` trajectories. They are `packed`, or else a prefix tree."""

    learning_rate: float
    temperature: float
    pass_tokens: int
    packed: bool = False
    kl: float = 0.0
    micro_rows: int | None = None


@dataclass(frozen=True)
class Learner:
    """The policy with its optimizer. There is a `reference` model only if the loss has a KL penalty."""

    config: LearnerConfig
    model: Decoder
    reference: Decoder | None
    optimizers: Optimizers
    ranks: Ranks

    def update(self, groups: Sequence[Sequence[Trajectory]]) -> dict[str, float]:
        """Takes one optimizer step on the groups, and returns its metrics. Without any advantage it does neither."""
        if metrics := self.accumulate(groups):
            metrics["grad_norm"] = float(self.optimizers.step(self.config.learning_rate))
        return metrics

    def accumulate(self, groups: Sequence[Sequence[Trajectory]]) -> dict[str, float]:
        """Leaves the whole batch's gradient on every rank, and returns the loss's metrics."""
        members = [
            (member, advantage)
            for group in groups
            for member, advantage in zip(group, advantages([member.reward or 0.0 for member in group]), strict=True)
        ]
        if not any(advantage for _, advantage in members):
            return {}
        tokens = sum(len(member.ids) for member, _ in members)
        members = [(member, advantage) for member, advantage in members if advantage or self.reference]
        inputs = [(*member.prompt_ids, *member.ids[:-1]) for member, _ in members]
        lay_out = packs_of if self.config.packed else trees_of
        passes: list[Tree | Packed] = list(lay_out(inputs, self.config.pass_tokens, self.config.micro_rows))
        sums = torch.zeros(4, dtype=torch.float64, device=self.ranks.device)
        for one in passes[self.ranks.rank :: self.ranks.world_size]:
            sums += self._backward(one, [members[number] for number in one.paths], tokens)
        gradients = []
        for weight in self.model.parameters():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradients.append(weight.grad)
        self.ranks.all_reduce_in_buckets(gradients)

        loss, ratio, clipped, kl = self.ranks.all_reduce(sums).tolist()
        computed = sum(len(member.ids) for member, _ in members)
        metrics = {"loss": loss / tokens, "ratio": ratio / computed, "clipped": clipped / computed}
        return metrics | {"kl": kl / computed} if self.reference else metrics

    def _backward(self, one: Tree | Packed, members: Sequence[tuple[Trajectory, float]], tokens: int) -> Tensor:
        """Adds the gradient of trajectories with their advantages. Returns the sums of loss, ratio, clipped and KL.

        Only the nodes that predict a sampled token get logits, once each, and a chunk of them at a time.
        """
        paths = zip(one.paths.values(), members, strict=True)
        nodes = np.concatenate([path[-len(member.ids) :] for path, (member, _) in paths])
        order = np.argsort(nodes, kind="stable")
        distinct, row_of = np.unique(nodes[order], return_inverse=True)
        columns = (
            [np.array(member.ids, np.int64) for member, _ in members],
            [_before_top_p(member) for member, _ in members],
            [np.full(len(member.ids), advantage, np.float32) for member, advantage in members],
        )
        arrays = (distinct, row_of, *(np.concatenate(parts)[order] for parts in columns))
        wanted, rows, targets, behaviour, advantage = (torch.from_numpy(each).to(self.ranks.device) for each in arrays)

        ids, positions, layout = one.inputs(self.ranks.device)
        with torch.no_grad():
            before = self.reference(ids, positions, **layout)[0, wanted] if self.reference else None
        hidden = self.model(ids, positions, **layout)[0].index_select(0, wanted)
        size, sums = chunk_tokens(self.model.config, self.ranks.device.type), []
        chunks = [each.detach().requires_grad_() for each in hidden.split(size)]
        edges = np.searchsorted(row_of, size * np.arange(len(chunks) + 1)).tolist()
        for number, chunk in enumerate(chunks):
            span = slice(edges[number], edges[number + 1])
            picked = (rows[span] - number * size) * self.model.config.vocab_size + targets[span]
            current = self._log_probs(self.model, chunk, picked)
            loss, kl = policy_loss(current, behaviour[span], advantage[span]), torch.zeros_like(current)
            if self.reference and before is not None:
                with torch.no_grad():
                    reference = self._log_probs(self.reference, before.split(size)[number], picked)
                kl = kl_loss(current, behaviour[span], reference)
                loss = loss + self.config.kl * kl
            (loss.sum() / tokens).backward()
            ratio = importance_ratio(current, behaviour[span])
            sums.append(torch.stack([loss, ratio, ratio >= MAX_RATIO, kl]).detach().sum(1, dtype=torch.float64))
        hidden.backward(torch.cat([each.grad for each in chunks if each.grad is not None]))
        return torch.stack(sums).sum(0)

    def _log_probs(self, model: Decoder, hidden: Tensor, picked: Tensor) -> Tensor:
        """Returns log-probabilities at the sampling temperature, by their places among all of the chunk's, [T]."""
        return model.logits(hidden).div_(self.config.temperature).log_softmax(-1).flatten().index_select(0, picked)


def _before_top_p(member: Trajectory) -> np.ndarray:
    """Returns the stored log-probabilities on the scale of the trainer's, which are not divided by what top-p kept."""
    return np.add(member.logprobs, member.nucleus if len(member.nucleus) else 0, dtype=np.float32)
