"""Runs a bundled recipe whole, with only its sizes and its store changed, through real services that fail.

A schedule on a Prefect server starts the run, a CPU and a GPU pool work on it, SeaweedFS stores it, and a local Hub
serves its data sets. The CDN refuses a download, the credentials expire, and one shard fails until the run is retried.
Every source has a credential and a scored problem planted in it. The command exits with an error unless the run leaves
those out and counts them, and ends with an exact mixture and an evaluated RL model.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path

from benchmarks.harness import TOKENLOOM, scratch, use_local_keys
from benchmarks.recount import exact_digest, read_rows, stream_of
from benchmarks.rehearsal_data import MARK, generated_data, planted, publish, published_data
from benchmarks.services.hub import HubServer
from benchmarks.services.orchestration import ENDED, Api, prefect_server, worker
from benchmarks.services.processes import wait_for
from benchmarks.services.s3 import Issuer, proxy_before, seaweed, temporary_credentials
from tokenloom import load_recipe
from tokenloom.configs.schema import Recipe
from tokenloom.flows.runtime.startup import set_prefect_defaults
from tokenloom.storage.batches import BatchFolder, read_problem_counts
from tokenloom.storage.evaluations import evaluation_folder
from tokenloom.storage.examples import read_part, read_prepared
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.data.decontaminate import CONTAMINATED, HELD_OUT
from tokenloom.tasks.data.secrets import SECRET
from tokenloom.tasks.reports.preview import preview_of
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.train.tokenizer_files import read_prompter

REFUSED = {"nanocoder-instruct": "snappy.parquet", "nanocoder-python": "python-part"}
"""The recipes, each with a part of the names of the files of which the CDN refuses a download."""
STORE = "store=s3://weed/rehearsal"
TOKENS = (4_000_000, 100_000)
FAILING_SHARD = "shard-00002.parquet"
SAFETY_KEYS = {"decontaminate", "secrets", "check_references", "cpu_seconds", "memory_mb", "packages", "split"}
SIZES = {
    # key: (the rehearsal, its small form)
    "mixture.seq_len": (512, 128),
    "mixture.shard_rows": (1024, 200),
    "mixture.unit_bytes": ("1M", "100K"),
    "mixture.holdout": (0.02, 0.1),
    "mixture.tokenizer.train.vocab_size": (4096, 512),
    "model.layers": (2, 1),
    "model.width": (128, 64),
    "model.heads": (4, 2),
    "model.ffn_width": (384, 128),
    "pretrain.batch_rows": (4, 8),
    "pretrain.stop_after_tokens": ("1M", "50K"),
    "pretrain.checkpoint_every": (100, 20),
    "pretrain.eval_rows": (32, 8),
    "sft.batch_rows": (1, 2),
    "sft.epochs": (4, 1),
    "rl.batches": (8, 3),
    "rl.groups": (32, 4),
    "rl.group_size": (4, 14),
    "rl.max_new_tokens": (64, 32),
    "rl.holdout": (0.05, 0.1),
    "evaluate.max_problems": (8, 2),
    "evaluate.max_new_tokens": (64, 8),
    "evaluate.held_out_bytes": ("20K", "2K"),
}


class Faults:
    """What the requests to S3 meet: one shard cannot be written, and the credentials expire at the first checkpoint."""

    def __init__(self, issuer: Issuer) -> None:
        self.issuer, self.refuses_shard, self.has_expired = issuer, True, False

    def __call__(self, method: str, path: str) -> int | None:
        if method == "PUT" and "/pretrain/checkpoints/" in path and not self.has_expired:
            self.has_expired = True
            self.issuer.expire()
        return 403 if method == "PUT" and self.refuses_shard and FAILING_SHARD in path else None


def require(condition: object, what: str) -> None:
    print(f"{'ok' if condition else 'FAILED':6} {what}", flush=True)
    if not condition:
        raise SystemExit(1)


def cli(*arguments: str) -> str:
    """Runs a command that must succeed, and returns all that it printed."""
    done = subprocess.run([*TOKENLOOM, *arguments], capture_output=True, text=True, timeout=900, check=False)
    output = done.stdout + done.stderr
    if done.returncode or "Traceback" in output:
        sys.exit(f"`tokenloom {arguments[0]}` failed:\n{output}")
    return output


def ended(api: Api, run: dict, count: int) -> dict:
    def state() -> dict | None:
        now = api.read(run)
        return now if now["run_count"] == count and now["state_type"] in ENDED else None

    return wait_for(state, seconds=3600, every=2)


def shortened(recipe: str, tokens: int) -> Iterator[str]:
    """Yields the settings for a mixture of so many tokens, with its phases in their proportions."""
    mixture = load_recipe(recipe).mixture
    yield f"mixture.total_tokens={tokens}"
    if mixture.phases:
        phases = [
            each.model_dump(mode="json", exclude_unset=True) | {"tokens": each.tokens * tokens // mixture.total_tokens}
            for each in mixture.phases
        ]
        yield f"mixture.phases={json.dumps(phases)}"


def rehearse(folder: Path, options: argparse.Namespace) -> None:
    settings = [STORE, *shortened(options.recipe, TOKENS[options.small])]
    settings += [f"{key}={sizes[options.small]}" for key, sizes in SIZES.items()]
    arguments, recipe = [options.recipe, *(f"--set={each}" for each in settings)], load_recipe(options.recipe, settings)
    named = SAFETY_KEYS & set(re.findall(r'"(\w+)":', recipe.model_dump_json(exclude_unset=True)))
    require(not named, f"the recipe names {', '.join(named) or 'no safety key'}")
    with ExitStack() as held:
        data = generated_data() if options.small else published_data(options.data)
        publish(hub := held.enter_context(HubServer()), planted(data))
        held.enter_context(seaweed(folder / "weed"))
        proxy = held.enter_context(proxy_before(os.environ["AWS_ENDPOINT_URL"]))
        proxy.fault = faults = Faults(held.enter_context(temporary_credentials(proxy, folder / "aws")))
        hub.fail("host", 403, every=10, path=REFUSED[options.recipe])
        (folder / "prefect").mkdir(exist_ok=True)
        api = held.enter_context(prefect_server(folder / "prefect", whole=True, on_postgres=True))
        os.environ["PREFECT_API_URL"] = api.url

        soon = datetime.now(UTC) + timedelta(seconds=240)  # less its seconds, which leaves 180 to deploy and schedule
        cli("deploy", *arguments, "--cpu-pool=cpu", "--gpu-pool=gpu", f"--cron={soon:%M %H} * * *")
        for pool in ("cpu", "gpu"):
            held.enter_context(worker(pool, folder / pool))
        (run,) = wait_for(lambda: api.flow_runs(recipe.name), seconds=400, every=2)
        require(run["auto_scheduled"], "the schedule started the run")

        state = ended(api, run, 1)["state"]
        require(
            state["name"] == "Failed" and "shards failed: 2." in state["message"], f"it failed: {state['message']:.60}"
        )
        faults.refuses_shard, proxy.requests[:] = False, []
        api.call(f"flow_runs/{run['id']}/set_state", {"state": {"type": "SCHEDULED", "name": "AwaitingRetry"}})
        state = ended(api, run, 2)["state"]
        require(state["name"] == "Completed", f"after Retry it is {state['name']}. {state['message'] or ''}")
        written = [Path(path).name for method, path in proxy.requests if method == "PUT" and "/shards/" in path]
        require(written == [FAILING_SHARD], f"Retry wrote only {', '.join(written)}")
        require(hub.count("host", 403) == 1, f"the CDN refused one of {hub.count('host')} requests")
        require(faults.issuer.refused, f"{faults.issuer.refused} requests met expired credentials")
        for stage in recipe.stages:
            runs = api.flow_runs(f"{recipe.mixture_name if stage == 'mixture' else recipe.name}-{stage}")
            states, pool = [each["state_name"] for each in runs], runs[-1]["work_pool_name"]
            wanted = (["Failed", "Completed"], "cpu") if stage == "mixture" else (["Completed"], "gpu")
            seconds = sum(each["total_run_time"] for each in runs)
            require(
                (states, pool) == wanted, f"{stage}: {', then '.join(states)} on the pool {pool}, in {seconds:.0f} s"
            )

        check_store(recipe := resolve(recipe), options.checker)
        check_planted(recipe)
        print(cli("verify", *arguments), cli("run", *arguments), sep="")
        if recipe.name != options.recipe:
            found = cli("pretrain", recipe.name, *base_settings(settings))
            require("Nothing to do" in found, f"`{recipe.name}` finds its model stored")


def base_settings(settings: list[str]) -> list[str]:
    return [f"--set={each}" for each in settings if not each.startswith(("sft.", "rl."))]


def check_store(recipe: Recipe, checker: Path | None) -> None:
    quotas = recipe.mixture.quotas
    require(exact_digest(recipe), f"the mixture is exact: {', then '.join(map(str, recipe.mixture.phase_quotas))}")
    if checker:
        given = [f"--seq-len={recipe.mixture.seq_len}", *(f"--quota={name}={quota}" for name, quota in quotas.items())]
        done = subprocess.run([sys.executable, checker, mixture_folder(recipe).location, *given], check=False)
        require(not done.returncode, f"{checker.name} agrees")
    counts = read_problem_counts(rl := train_folder(recipe, "rl"))
    require(counts.failing_references, f"RL left out {counts.failing_references} problems whose reference fails")
    updates = sum(BatchFolder.training(rl, batch).update().loss is not None for batch in range(recipe.rl.batches))
    require(updates, f"{updates} of {recipe.rl.batches} batches of RL changed the weights")
    scored = evaluation_folder(recipe).evaluation().models[-1]
    rates = {each.name for each in scored.scores} >= {f"{name} pass@1" for name in recipe.evaluate.sets}
    require(scored.digest == rl.model().digest and rates, "the RL model is scored on all four sets")
    require(not any("trained on" in each for each in scored.caveats), "it was trained on none of the scored problems")


def check_planted(recipe: Recipe) -> None:
    """Looks for the mark in the stored tokens, and in every prompt that RL could pose."""

    def check(source: str, text: str, secrets: int, problems: int) -> None:
        require(text and MARK not in text, f"{source}: nothing planted is in its {len(text):,} characters")
        require(secrets and problems, f"{source}: it counted {secrets} credentials and {problems} scored problems")

    mixture, sft = mixture_folder(recipe), train_folder(recipe, "sft")
    decode, rows = read_prompter(sft).vocabulary.decode, read_rows(mixture.location)
    for name, source in mixture.manifest().sources.items():
        problems = sum(count for reason, count in source.skipped.items() if reason.startswith("overlap with"))
        check(name, decode(stream_of(rows, name)), source.skipped.get("secret", 0), problems)
    prepared = read_prepared(sft)
    text = "".join(decode(read_part(sft, part).ids.values) for part in prepared.parts)
    for name, tally in prepared.sets.items():
        check(name, text, tally.dropped.get(SECRET, 0), tally.dropped.get(CONTAMINATED, 0))
    held_out = sum(tally.dropped.get(HELD_OUT, 0) for tally in prepared.sets.values())
    print(f"{'':6} SFT left out {held_out} conversations for RL's held-out problems")
    text = "".join(text for each in preview_of(stage_of(recipe, "rl")).examples for text, _ in each.stretches)
    counts = read_problem_counts(train_folder(recipe, "rl"))
    check("rl", text, counts.secrets, counts.contaminated)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", nargs="?", choices=REFUSED, default="nanocoder-instruct")
    data = parser.add_mutually_exclusive_group(required=True)
    data.add_argument("--data", type=Path, metavar="FOLDER", help="holds the public sets that docs/benchmarks.md lists")
    data.add_argument("--small", action="store_true", help="use generated problems, and need no files")
    parser.add_argument(
        "--checker", type=Path, metavar="SCRIPT", help="is given the mixture's URL, --seq-len and each --quota"
    )
    options = parser.parse_args()
    if options.checker and load_recipe(options.recipe).mixture.phases:
        parser.error("--checker is given the quotas of one phase, and this recipe has several.")
    if not (shutil.which("weed") and shutil.which("initdb")):
        parser.error("It needs `weed` and `initdb` on PATH. conda-forge has them in seaweedfs and postgresql.")
    use_local_keys()
    start = time.perf_counter()
    with scratch() as folder:
        secret = f"rehearsal:{uuid.uuid4().hex}"
        os.environ.update(PREFECT_HOME=str(folder / "prefect"), PREFECT_API_AUTH_STRING=secret, OMP_NUM_THREADS="1")
        set_prefect_defaults()
        rehearse(folder, options)
    print(f"The rehearsal took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
