"""The mixture through real worker processes, a Prefect server and an S3 server."""

import json
import re
import shutil
from collections import Counter

import pytest
from support import build_mixture, cli, exact_digest, kill_when, project, read_rows, snapshot, texts, write_jsonl

from benchmarks.services.orchestration import answered
from tokenloom.storage.local import is_in_memory
from tokenloom.storage.mixtures import mixture_folder

pytestmark = pytest.mark.usefixtures("api")


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_rows_are_the_same_for_one_worker_and_two_and_for_a_folder_and_s3(home, bucket, api):
    local, remote = project(home), project(home, f"store={bucket}/a/b")
    cli("materialize", "recipe.yaml", "--workers", 1)
    cli("materialize", "recipe.yaml", "--workers", 2, "--set", f"store={remote.store}")
    assert exact_digest(local) == exact_digest(remote)
    assert mixture_folder(local).manifest().shards == mixture_folder(remote).manifest().shards
    assert "objects are sound" in cli("verify", "recipe.yaml", "--set", f"store={remote.store}")
    artifact = answered("GET", f"{api.url}/artifacts/mixtures-tiny-report/latest", None).json()
    assert artifact["data"] == (home / "store/mixtures/tiny/report.md").read_text()


def test_pieces_made_here_are_not_downloaded_again_and_their_copies_do_not_outlive_the_run(
    home, bucket, proxy, unbroken, monkeypatch
):
    if is_in_memory(home):
        pytest.skip("needs a temp folder on a disk")
    (home / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(home / "temp"))
    for is_cached in (True, False):
        settings = [f"store={bucket}/{is_cached}", f"mixture.cache_pieces={is_cached}"]
        recipe, proxy.requests = project(home, *settings), []
        cli("materialize", "recipe.yaml", "--workers", 2, *(f"--set={each}" for each in settings))
        read = {path.rpartition("/")[2] for method, path in proxy.requests if method == "GET" and "/pieces/" in path}
        assert read == {"piece.json"} if is_cached else read > {"piece.json", "tokens.bin"}
        assert not list(home.glob("temp/tokenloom-staged-*")) and exact_digest(recipe) == unbroken


def test_small_files_share_tasks_and_give_the_rows_of_a_task_each(home, api):
    (home / "pages").mkdir()
    for number, text in enumerate(texts()):
        write_jsonl(home / f"pages/{number}.jsonl", [{"text": text}])
    settings = ["mixture.sources.web.dataset.files=pages", "mixture.unit_bytes=20K"]
    build_mixture(apart := project(home, *settings, "store=apart"))
    cli("materialize", "recipe.yaml", "--workers", 2, *(f"--set={each}" for each in settings))
    assert exact_digest(project(home, *settings)) == exact_digest(apart)
    tasks = [name for name in api.task_runs("tiny-mixture") if name.startswith("tokenize-web")]
    assert min(tasks).startswith("tokenize-web-00000-to-")
    assert len(tasks) < len(mixture_folder(apart).plan().streams["web"].parts) / 4


def test_a_users_filter_and_evaluation_sets_reach_the_workers(home):
    (home / "mine.py").write_text("def keep(page):\n    return not page['id'].endswith('7')\n")
    write_jsonl(home / "eval.jsonl", [{"prompt": text} for text in texts()[::3]])
    settings = ["mixture.sources.web.filters.function=mine.py:keep", "mixture.decontaminate.sets.quiz.files=eval.jsonl"]
    build_mixture(here := project(home, *settings, "store=here"))
    output = cli("materialize", "recipe.yaml", "--workers", 2, *(f"--set={each}" for each in settings))
    assert re.search(r"Skipped in web: overlap with quiz \d+, function \d+", output)
    assert exact_digest(here) == exact_digest(project(home, *settings))


def test_a_killed_run_with_phases_leaves_no_process_and_resumes_to_the_same_rows(home):
    phases = "mixture.phases=[{tokens: 5001}, {tokens: 3000, shares: {code: 40%, web: 60%}}]"
    recipe = project(home, "mixture.shard_rows=4", phases)
    arguments = ("materialize", "recipe.yaml", "--set", "mixture.shard_rows=4", "--set", phases)
    kill_when(mixture_folder(recipe).built_shards, *arguments, "--workers", 2)
    assert not mixture_folder(recipe).manifest()
    finished = {key: stamp for key, stamp in snapshot(home / "store").items() if key.parent.name == "receipts"}
    cli(*arguments, "--workers", 1)
    assert finished.items() <= snapshot(home / "store").items()
    build_mixture(unbroken := project(home, "store=unbroken", phases))
    assert exact_digest(recipe) == exact_digest(unbroken)
    tokens = [row["source"] for row in read_rows(mixture_folder(recipe).location) for _ in row["input_ids"][1:]]
    assert (Counter(tokens[:5001]), Counter(tokens[5001:])) == (
        {"code": 3751, "web": 1250},
        {"code": 1200, "web": 1800},
    )


def test_verify_names_each_damaged_shard_and_only_the_named_ones_are_rebuilt(home, api):
    recipe = project(home)
    build_mixture(recipe)
    digest, shards = exact_digest(recipe), home / "store/mixtures/tiny/shards"
    (shards / "shard-00000.parquet").unlink()
    flipped = bytearray((shards / "shard-00001.parquet").read_bytes())
    flipped[1000] ^= 1
    (shards / "shard-00001.parquet").write_bytes(flipped)
    shutil.copy(shards / "shard-00002.parquet", shards / "shard-00003.parquet")
    assert re.findall(r"--shard (\d)", cli("verify", "recipe.yaml", status=1)) == ["0", "1", "3"]
    assert json.loads(cli("status", "recipe.yaml", "--json"))["stages"]["mixture"]["missing_shards"] == [0]

    sound = snapshot(shards)[shards / "shard-00002.parquet"]
    shutil.rmtree(home / "store/pieces" / mixture_folder(recipe).plan().streams["web"].parts[0].key)
    cli("materialize", "recipe.yaml", "--shard", 0, "--shard", 1, "--shard", 3)
    built = {"tokenize-web-00000", "shard-00000", "shard-00001", "shard-00003", "manifest"}
    assert set(api.task_runs("tiny-mixture")) == built
    assert snapshot(shards)[shards / "shard-00002.parquet"] == sound
    assert exact_digest(recipe) == digest
    assert "objects are sound" in cli("verify", "recipe.yaml")


def test_a_shard_that_fails_is_named_and_does_not_stop_the_others(home, api):
    folder = build_mixture(project(home))
    shutil.rmtree(f"{folder.location}/shards")
    folder.store.delete(folder.marker)
    receipt = folder.store.read(folder.receipt_key(1)).replace(folder.receipt(1).token_digest.encode(), b"other")
    folder.store.write(folder.receipt_key(1), receipt)
    output = cli("materialize", "recipe.yaml", status=1)
    assert "shard-00001: The shard came out with other tokens" in output
    assert output.rstrip().endswith("tokenloom materialize recipe.yaml --shard 1")
    assert (folder.built_shards(), folder.manifest()) == ({0, 2, 3}, None)
    assert api.flow_runs("tiny-mixture")[-1]["state_name"] == "Failed"
    assert api.task_runs("tiny-mixture")["shard-00001"]["state_name"] == "Failed"
    assert re.search(r"mixture +failed +3 of 4 shards(.|\n)*Missing shards: 1\n", cli("status", "recipe.yaml"))


def test_a_source_smaller_than_its_quota_is_explained_and_leaves_the_name_free(home):
    project(home)
    output = cli("run", "recipe.yaml", "--set", "mixture.total_tokens=1M", status=2)
    assert re.search(
        r"has [\d,]+ tokens but its quota is [\d,]+ \([\d,]+ short\)\.\nAdd files to mixture\.sources\.", output
    )
    assert [path.name for path in (home / "store/mixtures/tiny").iterdir()] == ["failure.json"]
