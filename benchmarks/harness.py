"""What the benchmarks share: a whole process on two cores with its time and memory, and a command line of parts."""

import inspect
import json
import os
import pkgutil
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[1]
PEERS = ROOT / "benchmarks/peers"
TOKENLOOM = [sys.executable, "-P", "-m", "tokenloom"]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFILL, FENCE = "```python\n", "```"
CORES = 2
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


def run_parts(*parts: Callable[..., None]) -> None:
    """Runs the part that the command line names. A part's parameters are its arguments, and its docstring its help."""
    import typer

    app = typer.Typer(help=sys.modules["__main__"].__doc__, add_completion=False, pretty_exceptions_enable=False)
    for part in parts:
        app.command()(part)
    app()


@dataclass(frozen=True)
class Usage:
    """`peaks` holds each process's peak resident bytes, largest first. `disk` is the peak of the run's folder.

    `cpu` is the processor time of all its processes, each as of its last sample.
    """

    seconds: float
    peaks: tuple[int, ...]
    disk: int
    cpu: float

    @property
    def memory(self) -> str:
        return f"{self.peaks[0] / 1e6:,.0f} MB (by process: {', '.join(f'{peak / 1e6:,.0f}' for peak in self.peaks)})"


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tokenloom-") as folder:
        yield Path(folder).resolve()


def measure(command: Sequence[object], folder: Path, env: Mapping[str, str] | None = None) -> Usage:
    """Run a command in `folder`, which also takes its output, its caches and its temporary files."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    homes = {"PREFECT_HOME": f"{folder}/prefect", "HF_HOME": f"{folder}/hf", "TMPDIR": str(folder)}
    log, done = folder / "output.log", threading.Event()
    usages: dict[int, tuple[int, float]] = {}
    disk = [0]

    def watch(root: psutil.Process) -> None:
        disk_due = 0.0
        while not done.wait(0.2):
            usages.update(_usages(root))
            if time.monotonic() > disk_due:
                disk.append(disk_bytes(folder))
                disk_due = time.monotonic() + 5

    start = time.perf_counter()
    with log.open("wb") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env={**inherited, **OFFLINE, **homes, **(env or {})},
            stdout=output,
            stderr=output,
        )
    watcher = threading.Thread(target=watch, args=[psutil.Process(process.pid)])
    watcher.start()
    try:
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    finally:
        done.set()
        watcher.join()
        process.terminate()
    if status:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read_text(errors='replace')[-4000:]}")
    found = sorted((peak for peak, _ in usages.values()), reverse=True) or [0]
    # The kernel's figure covers what came after the last sample, but it starts from this process's own peak.
    if usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
        found[0] = max(found[0], 1024 * usage.ru_maxrss)
    return Usage(seconds, tuple(found), max(*disk, disk_bytes(folder)), sum(cpu for _, cpu in usages.values()))


def _usages(root: psutil.Process) -> Iterator[tuple[int, tuple[int, float]]]:
    """The kernel's high-water marks, which keep a peak that falls between two samples, and the processor times."""
    with suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with suppress(OSError, IndexError, psutil.Error):
                status = Path(f"/proc/{process.pid}/status").read_text()
                yield process.pid, (1024 * int(status.split("VmHWM:")[1].split()[0]), sum(process.cpu_times()[:2]))


def disk_bytes(folder: Path) -> int:
    """Counts a file with many names once."""
    blocks = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                stat = os.lstat(os.path.join(parent, name))
                blocks[stat.st_ino] = stat.st_blocks
    return 512 * sum(blocks.values())


def in_child(
    folder: Path, function: Callable[..., Any], *arguments: Any, env: Mapping[str, str] | None = None
) -> tuple[Any, Usage]:
    """Calls a benchmark's function in a measured process of its own. Arguments and result travel as JSON."""
    target = f"benchmarks.{Path(inspect.getfile(function)).stem}:{function.__name__}"
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-P", "-m", "benchmarks.harness", target, json.dumps(arguments, default=str)]
    run = measure(command, folder, {"PYTHONPATH": path, **(env or {})})
    return json.loads((folder / "result.json").read_text()), run


def cached_models() -> dict[str, str]:
    """Returns the setting with which a measured process, which is offline, finds the models that this user has."""
    from huggingface_hub import constants

    return {"HF_HUB_CACHE": constants.HF_HUB_CACHE}


@contextmanager
def used_prefect_home() -> Iterator[dict[str, str]]:
    """Yields the setting for a Prefect home whose database exists, as a user's does after a first run."""
    with scratch() as folder:
        measure([*TOKENLOOM, "materialize", "quickstart"], folder)
        yield {"PREFECT_HOME": str(folder / "prefect")}


def use_local_keys() -> None:
    """Replaces this process's AWS and Prefect settings, so that it reaches only the servers that it starts."""
    for name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_"))]:
        del os.environ[name]
    os.environ.update(OFFLINE, AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test", AWS_DEFAULT_REGION="us-east-1")


def tokenizer_of(corpus: Path) -> dict[str, str]:
    return {"load": str(corpus.resolve() / "tokenizer.json")}


def summary_of(corpus: Path) -> dict[str, Any]:
    """Returns the corpus's `bytes` and `texts`, and its `tokens` by folder and file."""
    return json.loads((corpus / "corpus.json").read_bytes())


def code_source(share: float, files: Sequence[Path]) -> dict[str, Any]:
    return text_source(share, files) | {"kind": "repository", "fim_rate": 0.5}


def text_source(share: float, files: Sequence[Path]) -> dict[str, Any]:
    return {"share": share, "dataset": {"files": [os.path.abspath(each) for each in files]}}


def materialize(
    folder: Path, env: Mapping[str, str] | None = None, evaluate: Mapping[str, Any] | None = None, **mixture: Any
) -> Usage:
    """Time the real command, at nanocoder's settings but for those given, and require its exact total."""
    settings = {"seq_len": 2048, "shard_rows": 32768, "holdout": 0.001} | mixture
    recipe = folder / "recipe.yaml"
    stages = {"mixture": settings} | ({"evaluate": evaluate} if evaluate else {})
    recipe.write_text(json.dumps({"name": "benchmark", "store": str(folder / "store"), **stages}))
    run = measure([*TOKENLOOM, "materialize", recipe, "--workers", CORES], folder, env)
    assert mixture["total_tokens"] in ("all", sum(stored_tokens(folder).values()))
    return run


def mixture_in(folder: Path) -> Path:
    return folder / "store/mixtures/benchmark"


def manifest_in(folder: Path) -> dict[str, Any]:
    return json.loads((mixture_in(folder) / "manifest.json").read_bytes())


def stored_tokens(folder: Path) -> dict[str, int]:
    return {name: source["tokens"] for name, source in manifest_in(folder)["sources"].items()}


if __name__ == "__main__":  # the child of `in_child`
    Path("result.json").write_text(json.dumps(pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2]))))
