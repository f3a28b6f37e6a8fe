"""Whether a stored shard holds the rows that the plan gives it."""

import numpy as np

from tokenloom.configs.errors import DamagedError
from tokenloom.storage.mixtures import MixtureFolder, Plan, Shard
from tokenloom.tasks.mixture.plan import place_shard


def check_shard(folder: MixtureFolder, plan: Plan, shard: Shard) -> None:
    rows, placed = folder.read_shard(shard), place_shard(plan, shard.number)
    pairs = ((rows.source, placed.source), (rows.offset, placed.offset), (rows.ids.lengths - 1, placed.tokens))
    is_placed = all(np.array_equal(*pair) for pair in pairs)
    if not is_placed or (rows.tokens(), rows.digest()) != (shard.tokens, shard.token_digest):
        raise DamagedError(f"{folder.store.location(folder.shard_key(shard.number))} does not hold the planned rows.")


def damage_of(folder: MixtureFolder, number: int) -> str | None:
    """What is wrong with a shard, if anything."""
    try:
        if not (shard := folder.receipt(number)):
            return f"{folder.store.location(folder.shard_key(number))} has not been built."
        check_shard(folder, folder.frozen_plan(), shard)
    except DamagedError as error:
        return str(error)
    return None
