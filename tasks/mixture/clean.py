"""Frees the tokens of a store's pieces. Their tables stay, for `trace` and for planning other mixtures."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tokenloom.storage.locks import lock
from tokenloom.storage.mixtures import MixtureFolder
from tokenloom.storage.pieces import TOKENS, Piece, find_piece, free_tokens, whole_pieces
from tokenloom.storage.stages import FAILURE
from tokenloom.storage.store import Store

PIECES_LOCK = "pieces"
"""Every build of a mixture shares this lock, and `clean` takes it alone."""
_AT_ONCE = 16


@dataclass(frozen=True)
class Cleaning:
    """The pieces to free, the `finished` mixtures that lose them, and how many are `spared` for `unfinished` ones."""

    pieces: list[Piece]
    spared: int
    finished: list[str]
    unfinished: list[str]

    @property
    def size(self) -> int:
        return sum(piece.files[TOKENS].size for piece in self.pieces)


def plan_cleaning(store: Store) -> Cleaning:
    """Finds the pieces that no unfinished mixture needs."""
    whole = whole_pieces(store)
    finished: dict[str, set[str]] = {}
    unfinished = []
    freed = set(whole)
    has_unplanned = False
    for name, folder in _mixtures(store).items():
        plan = folder.plan()
        keys = {part.key for stream in plan.streams.values() for part in stream.parts} if plan else set()
        if folder.is_whole():
            finished[name] = keys
        else:
            unfinished.append(name)
            freed -= keys
            has_unplanned |= plan is None
    if has_unplanned:  # it may need any piece, so only those of finished mixtures go
        freed &= set().union(*finished.values())
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        pieces = list(filter(None, pool.map(lambda key: find_piece(store, key), sorted(freed))))
    return Cleaning(pieces, len(whole - freed), [name for name in finished if finished[name] & freed], unfinished)


def clean(store: Store, cleaning: Cleaning) -> None:
    """Deletes the pieces' tokens. It is refused while any of the store's mixtures is being built."""
    with lock(store, PIECES_LOCK), ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(lambda piece: free_tokens(store, piece.key), cleaning.pieces))


def _mixtures(store: Store) -> dict[str, MixtureFolder]:
    keys = (key.partition("/") for key in store.keys("mixtures") if key.count("/") == 1)
    names = [name for name, _, file in keys if file != FAILURE]  # a refused mixture has left only that
    return {name: MixtureFolder.at(store, name) for name in names}
