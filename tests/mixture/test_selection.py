"""The filters that choose data, in whole mixtures: what is trained on, held out, counted, reported and traced."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from checkouts import AWS_KEY, code
from support import build_mixture, cli, exact_digest, read_rows, snapshot, stream_of, write_jsonl
from undo import Reader, undo_repository

from tokenloom import RecipeError, load_recipe
from tokenloom.errors import DataError
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.tasks.data import parquet
from tokenloom.tasks.mixture import audit, duplicates
from tokenloom.tasks.mixture.filters import Classifier
from tokenloom.tasks.mixture.trace import DroppedFile, Tracer
from tokenloom.tasks.stages.checks import preflight
from tokenloom.tasks.stages.mixture import MixtureStage
from tokenloom.tasks.stages.verify import verify

LANGUAGES = {"py": "Python", "c": "C", "go": "Go"}


def repository(name, files):
    records = [{"file_path": p, "language": LANGUAGES[p.rpartition(".")[2]], "content": c} for p, c in files.items()]
    return {"repo_path": name, "files": records}


def recipe_of(home, records, *overrides, **source):
    """All of one source, once."""
    if records:
        pq.write_table(pa.Table.from_pylist(records), home / "data.parquet", row_group_size=3, compression="none")
    kind = "repository" if "files" in pq.read_schema(home / "data.parquet").names else "text"
    sources = {"data": {"share": 1, "kind": kind, "dataset": {"files": "data.parquet"}} | source}
    mixture = {"total_tokens": "all", "holdout": 0, "seq_len": 64, "unit_bytes": 4000, "sources": sources}
    mixture["tokenizer"] = {"train": {"vocab_size": 400}}
    (home / "recipe.yaml").write_text(json.dumps({"name": "chosen", "store": "store", "mixture": mixture}))
    return load_recipe(home / "recipe.yaml", overrides)


def trained(recipe, wave=1):
    reader = Reader(build_mixture(recipe, wave))
    documents = reader.trained("data")
    is_repository = recipe.mixture.sources["data"].kind == "repository"
    return list(map(undo_repository, documents)) if is_repository else documents, reader.folder.manifest().sources[
        "data"
    ]


def tracer(recipe):
    folder = mixture_folder(recipe)
    return Tracer(folder, recipe.mixture, folder.plan())


def test_language_rates_keep_a_share_and_a_higher_rate_keeps_the_same_and_more(tmp_path):
    records = [repository(f"r{n}", {f"{m}.{e}": "x" for m in range(10) for e in LANGUAGES}) for n in range(40)]
    kept = {}
    for rate in (0.2, 0.5):
        rates = {"python": 1, "C": 0, "Rsut": 1, "other": rate}
        documents, summary = trained(recipe_of(tmp_path, records, f"name=r{rate}", filters={"language_rates": rates}))
        kept[rate] = {(name, path) for name, files in documents for path in files}
        counts = [sum(path.endswith(ending) for _, path in kept[rate]) for ending in LANGUAGES]
        assert counts == [400, 0, pytest.approx(400 * rate, abs=30)]
        assert summary.skipped == {"language rate": 1200 - len(kept[rate])}
        assert ["names Rsut, of which no file" in warning for warning in summary.profile.warnings] == [True]
    assert kept[0.2] < kept[0.5]


@pytest.mark.parametrize("paged_members", [1, 10_000])
@pytest.mark.parametrize("filters", [{"languages": "Python"}, {"language_rates": {"C": 0}}])
def test_a_file_that_its_language_drops_is_never_decoded(tmp_path, monkeypatch, filters, paged_members):
    monkeypatch.setattr(parquet, "PAGED_MEMBERS", paged_members)
    records = [repository("r", {"a.py": code(0), "b.c": "UNDECODABLE" * 20, "none.py": None})]
    recipe = recipe_of(tmp_path, records, filters=filters, split_by_language=True)
    data = tmp_path / "data.parquet"
    data.write_bytes(data.read_bytes().replace(b"UNDECODABLE", b"\xff" * 11))
    assert trained(recipe)[0] == [("r", {"a.py": code(0)})]
    with pytest.raises(DataError, match=r"row 1: its text is not UTF-8"):
        build_mixture(recipe_of(tmp_path, None, "name=kept", filters={"languages": "C"}))


def test_a_repository_is_split_into_its_languages_which_are_held_out_together(tmp_path):
    records = [
        repository(f"r{n}", {path: f"{path} {n}" for path in ("a.py", "b.c", "c.py", "d.go")}) for n in range(40)
    ]
    records.append(repository("only go", {"a.go": "a"}))
    recipe = recipe_of(
        tmp_path, records, "mixture.holdout=0.25", split_by_language=True, filters={"language_rates": {"Go": 0}}
    )
    documents, summary = trained(recipe)
    held_out = list(map(undo_repository, Reader(mixture_folder(recipe)).held_out("data")))
    for side in (documents, held_out):
        assert side and [list(files) for _, files in side] == [["a.py", "c.py"], ["b.c"]] * (len(side) // 2)
    assert not {name for name, _ in documents} & {name for name, _ in held_out}
    assert summary.skipped == {"language rate": 41}
    with pytest.raises(DataError, match="there is no field `language`"):
        unlabelled = [{"repo_path": "r", "files": [{"file_path": "a", "content": "a"}]}]
        preflight(recipe_of(tmp_path, unlabelled, "name=x", split_by_language=True), ["mixture"])


def forks():
    """Three forks of each repository. Each has a file of its own, between two that differ only by a comment."""
    return [
        repository(
            f"{owner}/{n}", {"a.py": f"# {owner}\n{code(n, 9)}", "own.py": code(f"{owner}{n}"), "z.py": code(-n - 1)}
        )
        for owner in "abc"
        for n in range(10, 20)
    ] + [repository("mirror", {"other name.py": code(10, 9)})]


def test_near_duplicates_keep_one_of_a_kind_and_never_on_both_sides_of_the_holdout(tmp_path):
    recipe = recipe_of(tmp_path, forks(), "mixture.holdout=0.5", filters={"near_duplicates": 0.8}, fim_rate=0.5)
    documents, summary = trained(recipe)
    held_out = list(map(undo_repository, Reader(mixture_folder(recipe)).held_out("data")))
    contents = [
        content.removeprefix(f"# {name[0]}\n") for name, files in documents + held_out for content in files.values()
    ]
    distinct = [code(n, 9) for n in range(10, 20)] + [code(-n - 1) for n in range(10, 20)]
    assert sorted(contents) == sorted(distinct + [code(f"{owner}{n}") for owner in "abc" for n in range(10, 20)])
    assert all(files for _, files in documents + held_out) and ["own.py"] in [list(files) for _, files in held_out]
    assert (summary.skipped, summary.documents) == ({"near-duplicate": 41}, len(documents))
    for example in summary.profile.examples["near-duplicate"]:
        originals = [f"{owner}{example.name[1:]}/{example.path}" for owner in "abc" if owner != example.name[0]]
        assert example.excerpt.removeprefix("like ") in [*originals, "mirror/other name.py"]
    many = recipe.model_copy(update={"store": str(tmp_path / "many")})
    build_mixture(many, wave=50)
    assert exact_digest(many) == exact_digest(recipe)


def test_repeats_keep_a_repository_whole_around_its_dropped_files(tmp_path):
    once, summary = trained(recipe_of(tmp_path, forks(), filters={"near_duplicates": 0.8, "drop_duplicates": True}))
    recipe = recipe_of(tmp_path, None, "name=thrice", filters={"near_duplicates": 0.8}, epochs=3)
    thrice, repeated = trained(recipe)
    assert repeated.quota == 3 * summary.quota and thrice[: len(once)] == once != thrice[-len(once) :]
    assert sorted(thrice, key=str) == sorted(once * 3, key=str)


def test_near_duplicate_texts_are_dropped_and_too_many_are_refused(tmp_path, monkeypatch):
    texts = [{"id": str(n), "text": f"{code(n % 20, 9)} Seen {n} times."} for n in range(60)]
    documents, summary = trained(recipe_of(tmp_path, texts, filters={"near_duplicates": "80%"}))
    assert sorted(text.partition(" Seen")[0] for text in documents) == sorted(code(n, 9) for n in range(20))
    assert summary.skipped == {"near-duplicate": 40}
    monkeypatch.setattr(duplicates, "MAX_FILES", 59)
    with pytest.raises(DataError, match=r"`near_duplicates` compares at most 59 .* use `drop_duplicates`"):
        build_mixture(recipe_of(tmp_path, None, "name=many", filters={"near_duplicates": 0.8}))


def test_trace_and_the_report_say_which_filter_dropped_what_and_show_no_secret(tmp_path):
    first = repository("first", {"a.py": code(1), "key.py": f"KEY = '{AWS_KEY}'\n", "tiny.py": "x = 1  # [a](b)\n"})
    fork = repository("fork", {"one.py": code(2, 40), "a.py": code(1), "two.py": code(3)})
    records = [first, fork, repository("only c", {"a.c": code(4)})]
    filters = {"secrets": True, "quality": True, "near_duplicates": 0.8, "languages": "Python"}
    recipe = recipe_of(tmp_path, records, "mixture.unit_bytes=1M", filters=filters)
    folder = build_mixture(recipe)

    def fates(name):
        return [(each.fate, each.dropped) for each in tracer(recipe).document(name)]

    secret = DroppedFile("key.py", "secret")
    assert fates("first") == [("trained", [secret, DroppedFile("tiny.py", "quality: too little")])]
    assert fates("first/key.py") == [("filtered", [secret])]
    assert fates("first/a.py") == [("trained", [])] and not fates("first/absent.py")
    assert fates("fork/a.py") == [("near-duplicate", [DroppedFile("a.py", "near-duplicate")])]
    assert fates("only c") == [("filtered", [DroppedFile("a.c", "language"), DroppedFile("", "empty document")])]
    traces = [each for name in ("first", "fork") for each in tracer(recipe).document(name)]
    assert sum(each.tokens for each in traces) == folder.manifest().quotas["data"]
    for row in range(folder.manifest().rows):
        in_row = {document.name for document in tracer(recipe).row(row).documents}
        assert in_row == {each.name for each in traces if row in each.rows}
    assert "Dropped key.py: secret" in cli(
        "trace",
        tmp_path / "recipe.yaml",
        "--document",
        "first",
        "--set=mixture.unit_bytes=1M",
    )

    report = folder.store.read(folder.report_key).decode().replace("\\", "")
    assert "first/key.py: line 1, AWS access key: ***" in report and "fork/a.py: like first/a.py" in report
    assert "Warning:** One repository, fork, has" in report
    assert "[a](b)" in report and b"[a](b)" not in folder.store.read(folder.report_key)
    assert not [path for path in snapshot(tmp_path / "store") if AWS_KEY.encode() in path.read_bytes()]


def test_short_texts_of_a_set_match_only_whole_and_only_when_asked(tmp_path):
    task = "Write a function to reverse the given tuple."
    write_jsonl(tmp_path / "eval.jsonl", [{"text": task, "hint": "only five words are here", "long": code(0)}])
    texts = [f'"""{task.upper()}"""', task.replace("tuple", "list"), "only five words are here"]
    sets = f"mixture.decontaminate.sets.quiz.files={tmp_path}/eval.jsonl"
    assert len(trained(recipe_of(tmp_path, [{"text": text} for text in texts], sets))[0]) == 3
    documents, summary = trained(
        recipe_of(tmp_path, None, sets, "name=short", "mixture.decontaminate.short_texts=true")
    )
    assert (documents, summary.skipped) == (texts[1:], {"overlap with quiz": 1})


def test_select_is_fitted_once_and_a_rebuilt_piece_needs_no_examples(tmp_path):
    def page(topic, n):
        return f"Page {n} is about {topic}, and how {topic} works. {code(n, 1)}"

    examples = tmp_path / "like.jsonl"
    write_jsonl(examples, [{"instruction": page("sorting", -n), "output": "Done."} for n in range(3)])
    texts = [{"text": page("billing" if n % 4 else "sorting", n)} for n in range(80)]
    recipe = recipe_of(tmp_path, texts, filters={"select": {"like": {"files": "like.jsonl"}, "keep": "25%"}})
    with pytest.raises(DataError, match=r"sources\.data: filters\.select\.like has 3 distinct examples, too few"):
        preflight(recipe, ["mixture"])
    write_jsonl(examples, [{"instruction": page("sorting", 100 + n), "output": "Done."} for n in range(12)])
    documents, summary = trained(recipe)
    assert sorted(documents) == sorted(each["text"] for each in texts[::4]) and summary.skipped == {"not selected": 60}

    digest, folder = exact_digest(recipe), mixture_folder(recipe)
    examples.unlink()
    for path in [*tmp_path.glob("store/pieces/*/tokens.bin"), *tmp_path.glob("store/mixtures/*/shards/*")]:
        path.unlink()
    build_mixture(recipe)
    assert exact_digest(recipe) == digest
    folder.store.write(folder.classifier_key("data"), b"other")
    assert ["classifiers/data.safetensors" in line for line in verify(recipe)[1]] == [True]


@pytest.mark.parametrize("share", ["0.1", "0.5", "0.97"])
def test_all_is_the_largest_total_that_the_shares_allow_whatever_the_workers(tmp_path, share):
    write_jsonl(tmp_path / "web.jsonl", [{"text": code(f"web {n}")} for n in range(200)])
    web = f"mixture.sources.web={{share: {1 - float(share):.2f}, dataset: {{files: {tmp_path}/web.jsonl}}}}"
    recipe = recipe_of(tmp_path, [{"text": code(n)} for n in range(40)], web, share=share)
    stage = MixtureStage(recipe)
    assert (stage.status().progress, stage.phases) == ("size not known yet", ())
    plan = build_mixture(recipe).plan()
    total = sum(plan.quotas.values())
    assert stage.is_done() and stage.phases == (plan.quotas,)

    def with_total(tokens):
        return recipe_of(tmp_path, None, web, f"name=t{tokens}", f"mixture.total_tokens={tokens}", share=share)

    many = recipe.model_copy(update={"store": str(tmp_path / "many")})
    build_mixture(many, wave=7), build_mixture(with_total(total))
    assert exact_digest(recipe) == exact_digest(many) == exact_digest(with_total(total))
    with pytest.raises(DataError, match=rf"lower mixture\.total_tokens to {total:,}"):
        build_mixture(with_total(total + 20))
    if share == "0.97":  # the other source is read only as far as it is needed
        assert len(list(tmp_path.glob("store/pieces/*"))) < len(plan.streams["data"].parts) + 5


def test_all_of_nothing_and_a_total_that_is_no_number_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"data has no token\. Skipped: too short 1"):
        build_mixture(recipe_of(tmp_path, [{"text": "a"}], filters={"min_chars": 5}))
    with pytest.raises(RecipeError, match=r"total_tokens is 'most', but should be a whole number"):
        recipe_of(tmp_path, None, "mixture.total_tokens=most")


def audited_records():
    def files(n):
        return {f"{n}-{m}.{'c' if m % 3 else 'py'}": code(f"{n} {m}", 2 + (n * m) % 30) for m in range(1 + n % 12)}

    return [repository(f"r{n}", files(n)) for n in range(400)]


@pytest.mark.parametrize(
    ("read_bytes", "text_bytes"), [(10**9, 10**9), (10**9, 6_000_000), (900_000, 10**9), (1_500_000, 3_000_000)]
)
def test_an_audit_estimates_what_a_build_finds_within_its_margin_and_stores_nothing(
    tmp_path, monkeypatch, read_bytes, text_bytes
):
    monkeypatch.setattr(audit, "LOCAL_BYTES", read_bytes)
    monkeypatch.setattr(audit, "TEXT_BYTES", text_bytes)
    filters = {"language_rates": {"C": 0.5}, "quality": True}
    small = ["mixture.unit_bytes=10M", "mixture.seq_len=4096", "mixture.tokenizer.train.sample_chars=50K"]
    recipe = recipe_of(tmp_path, audited_records(), *small, filters=filters)
    (found,) = MixtureStage(recipe).audit().sources
    assert not (tmp_path / "store").exists()
    true = build_mixture(recipe).manifest().sources["data"]
    assert (
        true.quota == true.profile.available == len(stream_of(read_rows(mixture_folder(recipe).location), "data")) - 1
    )
    is_exact = read_bytes == text_bytes
    assert (found.profile.margin == 0) == is_exact == (found.sampled_files == 2584)
    assert abs(found.profile.available - true.quota) <= found.profile.margin + 0.005 * true.quota < 0.25 * true.quota
    assert found.languages == pytest.approx(true.languages, rel=0 if is_exact else 0.25)
    assert found.skipped["language rate"] == pytest.approx(true.skipped["language rate"], rel=0 if is_exact else 0.25)
    assert not [each for each in found.profile.warnings if "too small" in each], "`all` cannot be too much"


@pytest.mark.parametrize("is_sampled", [False, True])
@pytest.mark.parametrize(("files", "share"), [(100, 0.2), (900, 0.69)])
def test_an_audit_gives_a_repositorys_share_of_the_source_and_not_of_its_quota(
    tmp_path, monkeypatch, files, share, is_sampled
):
    records = [
        repository(f"r{n}", {f"{n}-{m}.py": code(f"{n} {m}", 2) for m in range(count)})
        for n, count in enumerate([files, 100, 100, 100, 100])
    ]
    recipe = recipe_of(tmp_path, records, "mixture.total_tokens=2000", "mixture.tokenizer.train.sample_chars=50K")
    if is_sampled:
        monkeypatch.setattr(audit, "TEXT_BYTES", 2.5 * (tmp_path / "data.parquet").stat().st_size)
    (found,) = MixtureStage(recipe).audit().sources
    profile = found.profile
    assert (profile.margin > 0) == is_sampled
    assert profile.repositories["r0"] / profile.available == pytest.approx(share, abs=0.15 if is_sampled else 0.03)
    assert ("One repository, r0" in str(profile.warnings)) == (share > 0.5)


def test_audit_prints_sizes_examples_and_warnings(tmp_path):
    records = [
        repository("huge", {"a.py": code(0, 300)}),
        repository("\x1b[2J", {"k.py": f"k = '{AWS_KEY}'"}),
    ]
    recipe_of(tmp_path, records, filters={"secrets": True})
    arguments = ["audit", tmp_path / "recipe.yaml", "--set=mixture.total_tokens=1M", "--set=mixture.holdout=0.001"]
    output = cli(*arguments)
    for line in ("times its quota of 1,000,000", "Python", "k.py: line 1, AWS access key: ***", "data is too small"):
        assert line in output
    assert "Warning: One repository, huge, has 100%" in output and "Warning: data has nothing held out" in output
    assert AWS_KEY not in output and "\x1b" not in output
    assert '"secret": 1' in cli(*arguments, "--json")


def test_select_keeps_its_share_of_texts_that_it_cannot_tell_apart():
    sample = [f"word{number}" for number in range(200)]
    fitted = Classifier.fit([f"example{number}" for number in range(10)], sample, 0.25)
    assert sum(map(fitted.keeps, sample)) == 50
