"""Makes and freezes what is fitted on a sample of the sources: the tokenizer, and the classifier of each `select`.

Both are part of every piece's key. Fitted anew after any change to a source, they would have all of it tokenized again.
So with `mixture.reuse_fitted` they are also kept in `fitted/`, under a key of the settings and not of the content.
Without it, a build that fails on its data keeps them in the same way, but in its own folder and for itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tokenloom.configs.mixture import MixtureBlock, SelectBlock, TokenizerBlock, TrainTokenizerBlock
from tokenloom.errors import RecipeError, error_context
from tokenloom.storage.mixtures import FileLists, MixtureFolder
from tokenloom.storage.records import fingerprint
from tokenloom.storage.store import Checksum, Store
from tokenloom.tasks.data.factory import Reader
from tokenloom.tasks.data.tokenizer import Vocabulary
from tokenloom.tasks.mixture.filters import Classifier, examples_reader, read_examples
from tokenloom.tasks.mixture.sources import Source, freeze_files, sources_of, units_of
from tokenloom.tasks.mixture.tokenizer import load_tokenizer, sample_texts, train_tokenizer, with_fim_order

FITTED = "fitted"
_CLASSIFIER_SAMPLE_CHARS = 40_000_000
_ORIGIN = tuple(f"dataset.{key}" for key in ("files", "folders", "hub", "config", "path", "revision", "split"))


def make_tokenizer(block: TokenizerBlock, sources: Sequence[Source], lists: FileLists) -> bytes:
    if block.train:
        trained_on = [source for source in sources if source.block.held_out != "all"]
        return with_fim_order(train_tokenizer(block.train, units_of(trained_on, lists)), block.fim_order)
    return with_fim_order(load_tokenizer(str(block.load), sources[0].edition, block.for_loaded_model), block.fim_order)


def freeze_tokenizer(folder: MixtureFolder, block: TokenizerBlock, sources: Sequence[Source]) -> None:
    folder.store.create(folder.tokenizer_key, make_tokenizer(block, sources, freeze_files(folder, sources)))


def inherited_tokenizer(store: Store, mixture: MixtureBlock) -> bytes:
    """Returns the ancestors' tokenizer, and raises if the recipe asks for another."""
    first, last = (MixtureFolder.at(store, mixture.ancestors[at]) for at in (0, -1))
    theirs, block = store.read_checked(last.tokenizer_key, last.finished_manifest().tokenizer), mixture.tokenizer
    binding = first.binding()
    if block.train:
        made = binding.settings if binding else {}
        asked = block.train.model_dump(exclude_unset=True)
        is_same = all(made.get(f"mixture.tokenizer.train.{key}") == value for key, value in asked.items())
    else:
        loaded = load_tokenizer(str(block.load), binding.edition if binding else mixture.edition)
        is_same = Vocabulary(loaded).entries == Vocabulary(theirs).entries
    if not is_same:
        raise RecipeError(
            f"mixture.tokenizer asks for another tokenizer than that of the mixture {mixture.ancestors[-1]}, on which "
            "the model of pretrain.from was trained. Remove mixture.tokenizer to inherit that one."
        )
    return with_fim_order(theirs, block.fim_order)


def make_classifier(source: Source, examples: Reader, lists: FileLists) -> Classifier:
    select = source.block.filters.select
    assert select
    with error_context(f"mixture.sources.{source.name}"):
        wanted = read_examples(examples)
    sample = sample_texts(source, source.units(lists.sources[source.name]), _CLASSIFIER_SAMPLE_CHARS)
    return Classifier.fit(wanted, list(sample), select.keep)


def freeze_classifier(folder: MixtureFolder, source: Source, examples: Reader) -> None:
    lists = folder.file_lists()
    assert lists
    folder.store.create(folder.classifier_key(source.name), make_classifier(source, examples, lists).to_bytes())


def with_classifier(folder: MixtureFolder, source: Source) -> Source:
    """Returns the source with the checksum of its stored classifier, if it selects."""
    if not source.block.filters.select:
        return source
    return replace(source, classifier=Checksum.of_bytes(folder.store.read(folder.classifier_key(source.name))))


def stored_fitted(folder: MixtureFolder, mixture: MixtureBlock, key: str) -> bytes | None:
    """Returns the tokenizer or classifier that the mixture has under `key`, or that it would adopt for it."""
    if folder.store.exists(key):
        return folder.store.read(key)
    if key == folder.tokenizer_key and mixture.ancestors:
        return inherited_tokenizer(folder.store, mixture)
    keys = [shared for own, shared in _shared_keys(folder, mixture) if own == key]
    return next((folder.store.read(each) for each in keys if folder.store.exists(each)), None)


def classifier_of(folder: MixtureFolder, mixture: MixtureBlock, source: Source, lists: FileLists) -> Classifier | None:
    """Returns the source's stored classifier, or else fits it without storing it."""
    if not (select := source.block.filters.select):
        return None
    stored = stored_fitted(folder, mixture, folder.classifier_key(source.name))
    return Classifier.from_bytes(stored) if stored else make_classifier(source, examples_reader(select), lists)


def adopt_fitted(folder: MixtureFolder, mixture: MixtureBlock) -> list[str]:
    """Copies in the ancestors' tokenizer, and what was fitted with these settings, and returns a line for each."""
    store, lines = folder.store, []
    if mixture.ancestors and not store.exists(folder.tokenizer_key):
        store.create(folder.tokenizer_key, inherited_tokenizer(store, mixture))
        lines.append(f"Using the tokenizer of {mixture.ancestors[-1]}, which this mixture continues.")
    if not (mixture.reuses_fitted or store.keys(folder.key(FITTED))):
        return lines
    for own, shared in _shared_keys(folder, mixture):
        if not store.exists(own) and store.exists(shared):
            store.create(own, store.read(shared))
            lines.append(f"Using {store.location(shared)}, from an earlier run. Delete it to have it fitted anew.")
    return lines


def keep_fitted(folder: MixtureFolder, mixture: MixtureBlock) -> None:
    """Keeps the mixture's tokenizer and classifiers for later builds. Do not call it if the sources were too small."""
    for own, shared in _shared_keys(folder, mixture):
        if folder.store.exists(own):
            folder.store.create(shared, folder.store.read(own))


def _shared_keys(folder: MixtureFolder, mixture: MixtureBlock) -> Iterator[tuple[str, str]]:
    """Yields each fitted object's key in the mixture, with the key under which it is kept."""
    fitted, sources = FITTED if mixture.reuses_fitted else folder.key(FITTED), sources_of(mixture)
    if (train := mixture.tokenizer.train) and not mixture.ancestors:
        order = "-spm" if mixture.tokenizer.fim_order == "spm" else ""
        yield folder.tokenizer_key, f"{fitted}/tokenizer-{tokenizer_key(train, sources)}{order}.json"
    for source in sources:
        if select := source.block.filters.select:
            yield (
                folder.classifier_key(source.name),
                f"{fitted}/classifier-{classifier_key(select, source)}.safetensors",
            )


# Each key hashes all that its result depends on. Raise its `version` when the same struct gives another result.


def tokenizer_key(block: TrainTokenizerBlock, sources: Sequence[Source]) -> str:
    if sources[0].edition == 1:
        return fingerprint([block.model_dump(), {each.name: _sample_settings_1(each) for each in sources}])[:16]
    samples = [_sample(source) for source in sources if source.block.held_out != "all"]
    key = {"version": 2, "samples": samples, "vocab_size": block.vocab_size, "sample_chars": block.sample_chars}
    return fingerprint(key)[:16]


def classifier_key(block: SelectBlock, source: Source) -> str:
    like = block.like
    examples = like.model_dump() if like.hub else examples_reader(block).digest()  # the Hub is not asked
    if source.edition == 1:
        return fingerprint([_sample_settings_1(source), examples, block.keep])[:16]
    key = {
        "version": 2,
        "sample": _sample(source),
        "examples": fingerprint(examples),
        "reading": like.model_dump(include={"columns", "backend", "where", "max_records", "text"}),
        "keep": block.keep,
    }
    return fingerprint(key)[:16]


def _sample(source: Source) -> dict[str, Any]:
    """Returns all that decides which of a source's texts are sampled, but for their content."""
    return {
        "version": 2,
        "origin": source.settings(_ORIGIN),
        "reading": source.reading(),
        "holdout": [source.holdout, source.block.held_out] if source.block.held_out else source.holdout,
        "unit_bytes": source.unit_bytes,
    }


def _sample_settings_1(source: Source) -> list[Any]:
    block = source.block
    apart = {"select", "function", "drop_duplicates", "near_duplicates", "max_repository_tokens", "secrets"}
    filters = block.filters.model_dump(exclude_defaults=True, exclude=apart)
    filters |= block.filters.model_dump(include={"secrets"}, exclude_unset=True)
    dataset = block.dataset.model_dump(exclude_defaults=True, exclude_unset=True)
    function = source.function and source.function.digest
    return [dataset, block.kind, filters, function, source.seed, source.holdout]
