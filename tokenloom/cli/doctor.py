"""`tokenloom doctor`: whether this machine can run a recipe.

All checks run at once, each in a process of its own, so that one that hangs or crashes holds up no other. A check
imports only what it tries. It returns a `Finding`, or raises where it fails.
"""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import Literal

from tokenloom.configs.blocks import MODEL_NAME, Block, DatasetBlock
from tokenloom.configs.rl import SandboxBlock
from tokenloom.configs.schema import Recipe, blocks_of
from tokenloom.configs.training import DEFAULT_ENCODER, VisionBlock
from tokenloom.errors import RecipeError, TokenloomError, error_context
from tokenloom.redaction import redacted
from tokenloom.storage.retry import PATIENCE_VARIABLE
from tokenloom.tasks.common.resources import cores, memory
from tokenloom.tasks.common.workers import WorkerFailed, WorkerGroup

_HUB_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Finding:
    """What a check found. A warning or a failure says its remedy, and only a failure would stop the recipe."""

    outcome: Literal["ok", "unused", "warning", "failed"]
    text: str


def examine(recipe: Recipe | None, seconds: float) -> Iterator[tuple[str, Finding]]:
    """Yields each check's finding, in order. One that has not ended `seconds` after the start is stopped, and fails."""
    deadline = monotonic() + seconds
    with ThreadPoolExecutor(len(CHECKS)) as threads, ExitStack() as held:
        children = {name: held.enter_context(WorkerGroup(f"{name} check", __name__)) for name in CHECKS}
        coming = {name: threads.submit(child.call, "run_check", name, recipe) for name, child in children.items()}
        for name, (_, remedy) in CHECKS.items():
            try:
                finding = coming[name].result(max(0.0, deadline - monotonic()))
            except TimeoutError:
                finding = Finding("failed", f"No answer within {seconds:g} s. {remedy} Or raise --timeout.")
            except WorkerFailed:
                finding = Finding("failed", f"The check's process crashed. {remedy}")
            yield name, Finding(finding.outcome, redacted(finding.text))


def run_check(name: str, recipe: Recipe | None) -> Finding:
    """Runs one check. What libraries print is discarded, since it could quote a credential."""
    os.environ[PATIENCE_VARIABLE] = "0"
    with open(os.devnull, "w") as nowhere:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(nowhere.fileno(), stream.fileno())
    check, remedy = CHECKS[name]
    try:
        return check(recipe)
    except TokenloomError as error:
        return Finding("failed", str(error))
    except Exception as error:  # a broken installation or setting can raise anything
        return Finding("failed", f"{type(error).__name__}: {str(error).rstrip('.')}. {remedy}")


def store(recipe: Recipe | None) -> Finding:
    from tokenloom.storage.retry import folder_fault
    from tokenloom.storage.store import Store

    found = Store(recipe.store if recipe else os.path.abspath(Recipe.model_fields["store"].default))
    if not found.is_folder:
        found.check_writable()
        return Finding("ok", f"{found.url} can be listed and written, and honours conditional writes.")
    root = Path(found.path(""))
    nearest = next(folder for folder in (root, *root.parents) if os.path.lexists(folder))
    try:
        with tempfile.TemporaryDirectory(dir=nearest, prefix=".doctor-") as trial:
            Store(trial).create("probe", b"probe")
    except OSError as error:
        raise folder_fault(OSError(error.errno, error.strerror, str(nearest)), found.url, "written") from None
    return Finding("ok", f"{found.url} can be written, and has {shutil.disk_usage(nearest).free / 1e9:,.1f} GB free.")


def credentials(recipe: Recipe | None) -> Finding:
    """Says where they come from. Whether they are accepted shows in the checks that use them."""
    found = []
    places = [recipe.store if recipe else None]
    for dataset in datasets_of(recipe).values():
        places += [*(dataset.files or ()), dataset.image_folder]
    if buckets := [place for place in places if place and place.startswith("s3://")]:
        from botocore.exceptions import BotoCoreError  # type: ignore[import-untyped]
        from botocore.session import Session  # type: ignore[import-untyped]

        remedy = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or name a profile in AWS_PROFILE."
        try:
            keys = Session().get_credentials()
        except BotoCoreError as error:
            raise RecipeError(f"The credentials for S3 cannot be loaded: {str(error).rstrip('.')}. {remedy}") from None
        if not keys:
            raise RecipeError(f"There are no credentials for {buckets[0]}. {remedy}")
        found.append(f"S3's keys come from {'the environment' if keys.method == 'env' else keys.method}.")
    sets = [key for key, each in datasets_of(recipe).items() if each.hub]
    if sets or hub_models_of(recipe):
        from huggingface_hub import get_token

        if not get_token() and any(key.startswith("mixture.sources.") for key in sets):
            found.append("The Hub has no token, and its anonymous limits slow a mixture. Set HF_TOKEN on every worker.")
            return Finding("warning", " ".join(found))
        found.append("The Hub has a token." if get_token() else "The Hub is asked without a token.")
    return Finding("ok", " ".join(found)) if found else Finding("unused", "Neither S3 nor the Hub is used.")


def files(recipe: Recipe | None) -> Finding:
    if not (sets := {key: each for key, each in datasets_of(recipe).items() if each.files or each.folders}):
        return Finding("unused", "No data comes from files.")
    from tokenloom.tasks.data.folders import matched_folders
    from tokenloom.tasks.data.globs import list_files

    sizes, folders = dict[str, int](), set[str]()
    for key, each in sets.items():
        with error_context(key):
            folders.update(matched_folders(each.folders or ()))
            sizes |= {file.url: file.size for file in list_files(each.files or (), bool(each.backend or each.reader))}
    found = f"Files: {len(sizes):,}, with {sum(sizes.values()) / 1e6:,.1f} MB."
    return Finding("ok", f"Every pattern matches. {found}" + (f" Folders: {len(folders):,}." if folders else ""))


def hub(recipe: Recipe | None) -> Finding:
    sets = {key: each for key, each in datasets_of(recipe).items() if each.hub and not (each.reader or each.backend)}
    if not (models := hub_models_of(recipe)) and not sets:
        return Finding("unused", "Nothing comes from the Hub, so it was not asked.")
    from tokenloom.tasks.data.factory import HubReader

    names = []
    for key, each in sets.items():
        with error_context(key):
            listed = HubReader(each, "test" if key.startswith("evaluate.") else "train").files()
        names.append(f"{each.hub} (files: {len(listed):,})")
    for key, (name, revision) in models.items():
        with error_context(key):
            names.append(check_model(name, revision))
    return Finding("ok", f"Found {', '.join(dict.fromkeys(names))}.")


def check_model(name: str, revision: str | None) -> str:
    """Asks the Hub for a model, without downloading it."""
    from huggingface_hub import HfApi, constants, try_to_load_from_cache
    from huggingface_hub.errors import GatedRepoError, OfflineModeIsEnabled

    from tokenloom.tasks.common.hub import HUB_ERRORS, cause_of, check_gate, is_transient, over_allowance

    try:
        if HfApi().model_info(name, revision=revision, timeout=_HUB_TIMEOUT_SECONDS).gated:
            check_gate("model", name, _HUB_TIMEOUT_SECONDS)
        return name
    except GatedRepoError:
        raise RecipeError(
            f"{name} is gated. Accept its terms at {constants.ENDPOINT}/{name}, and set HF_TOKEN to that account's."
        ) from None
    except (*HUB_ERRORS, ValueError) as error:
        if spent := over_allowance(name, error):
            raise spent from None
        if isinstance(error, OfflineModeIsEnabled):
            remedy = "Unset HF_HUB_OFFLINE."
        elif isinstance(error, HUB_ERRORS) and is_transient(error):
            remedy = "Check the network and HF_ENDPOINT."
        else:
            remedy = "Correct its name or revision, or set HF_TOKEN if it is private."
            raise RecipeError(f"{name} is no folder, and the Hub has no such model. {remedy}") from None
        if isinstance(try_to_load_from_cache(name, "config.json", revision=revision), str):
            return f"{name} (in the cache only)"
        raise RecipeError(f"{name} is not in the cache, and cannot be fetched ({cause_of(error)}). {remedy}") from None


def gpu(recipe: Recipe | None) -> Finding:
    wanted = {key: each for key, each in devices_of(recipe).items() if each[0] != "cpu"}
    if recipe and not wanted:
        return Finding("unused", "No stage uses one.")
    import torch

    from tokenloom.tasks.model.devices import check_device

    for key, (device, ranks) in (wanted or {"device": ("auto", 1)}).items():
        with error_context(key):
            check_device(device, ranks)
    if not torch.cuda.is_available():
        remedy = "For more than a toy, train on a machine with an NVIDIA GPU."
        cpu = f"the CPU (cores: {cores()}, memory: {memory() / 1e9:,.1f} GB)"
        return Finding("warning", f"PyTorch {torch.__version__} sees no GPU, so models run on {cpu}. {remedy}")
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    torch.ones(1, device="cuda").sum().item()  # a build without kernels for this GPU still lists it
    kinds = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    return Finding("ok", f"PyTorch {torch.__version__} sees {kinds}.")


def sandbox(recipe: Recipe | None) -> Finding:
    blocks = dict(blocks_of(SandboxBlock, recipe))
    if recipe and "evaluate" in recipe.stages:
        blocks = blocks or {"evaluate.sandbox": SandboxBlock()}  # it takes RL's, where it has none of its own
    elif recipe and recipe.rl and recipe.rl.reward.function:
        del blocks["rl.sandbox"]
    if recipe and not blocks:
        return Finding("unused", "No stage runs generated code.")
    isolated = [key for key, each in blocks.items() if each.isolation == "kernel"]
    if recipe and not isolated:
        key = f"{next(iter(blocks))}.isolation"
        return Finding("warning", f"Generated code runs with your own rights. Remove `{key}` to isolate it.")
    from tokenloom.tasks.rewards.rewards import check_sandbox

    for key, block in (blocks or {"rl.sandbox": SandboxBlock()}).items():
        check_sandbox(block, key)
    return Finding("ok", "A trial program was refused a file, a socket and a signal.")


def prefect(recipe: Recipe | None) -> Finding:
    from prefect import get_client
    from prefect.settings import PREFECT_API_REQUEST_TIMEOUT, PREFECT_CLIENT_MAX_RETRIES, temporary_settings

    from tokenloom.flows.runtime.server import bypass_proxy, named_api, writable_home

    with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0, PREFECT_API_REQUEST_TIMEOUT: 5}), named_api() as url:
        if url:
            with get_client(sync_client=True) as client:
                versions = f"It has Prefect {client.api_version()}, and this machine {version('prefect')}."
            return Finding("ok", f"The server at {url} answers. {versions}")
    bypass_proxy("")  # which refuses proxies that cannot be used
    return Finding("ok", f"No server is named, so commands embed one, with its history in {writable_home()}.")


def cluster(recipe: Recipe | None) -> Finding:
    if not (mixture := recipe and recipe.mixture) or mixture.is_local:
        return Finding("unused", "No Dask scheduler is named.")
    from tokenloom.flows.runtime.clusters import check_cluster

    check_cluster(mixture)
    if mixture.slurm:
        return Finding("ok", "Slurm would accept the mixture's jobs.")
    return Finding("ok", f"The Dask scheduler at {mixture.scheduler} has workers, with the packages of this machine.")


def extras(recipe: Recipe | None) -> Finding:
    modules = {"vision": "PIL"} if any(blocks_of(VisionBlock, recipe)) else {}
    if any(getattr(block, "wandb", None) for _, block in blocks_of(Block, recipe)):
        modules["wandb"] = "wandb"
    if absent := ",".join(extra for extra, module in modules.items() if not find_spec(module)):
        raise RecipeError(f"The recipe needs packages that are not installed. In a clone: pip install '.[{absent}]'")
    return Finding("ok", f"Installed: {', '.join(modules)}.") if modules else Finding("unused", "None is needed.")


# Each check has a remedy for a failure that it does not explain itself.
CHECKS: dict[str, tuple[Callable[[Recipe | None], Finding], str]] = {
    "store": (store, "Check `store`, and for S3 the network and AWS_ENDPOINT_URL."),
    "credentials": (credentials, "Check the AWS_ variables and HF_TOKEN."),
    "files": (files, "Check that the disks and servers in `dataset.files` can be reached."),
    "Hub": (hub, "Check the network, HF_ENDPOINT and HF_TOKEN."),
    "GPU": (gpu, "Check `nvidia-smi`, and install a build of PyTorch that suits this machine."),
    "sandbox": (sandbox, "Use Linux 5.13 or later with Landlock enabled."),
    "Prefect": (prefect, "Check PREFECT_API_URL and `prefect config view`."),
    "cluster": (cluster, "Check that `mixture.scheduler` names a Dask scheduler with workers."),
    "extras": (extras, "Install Tokenloom again."),
}


def datasets_of(recipe: Recipe | None) -> dict[str, DatasetBlock]:
    return {key: each for key, each in blocks_of(DatasetBlock, recipe) if not each.origin}


def hub_models_of(recipe: Recipe | None) -> dict[str, tuple[str, str | None]]:
    """Returns the Hub models' ids and revisions, by key. The loader has made every local path absolute."""
    if not recipe:
        return {}
    named = {"model.load": recipe.model.load}
    if recipe.mixture and recipe.mixture.tokenizer.load != recipe.model.load:
        named["mixture.tokenizer.load"] = recipe.mixture.tokenizer.load
    if recipe.sample and not re.fullmatch(MODEL_NAME, recipe.sampled_model):
        named["sample.model"] = recipe.sampled_model
    for stage, block in blocks_of(VisionBlock, recipe):
        if recipe.adds_encoder(stage):
            named[f"{stage}.encoder"] = block.encoder or DEFAULT_ENCODER
    return {
        key: (name, recipe.model.revision if key == "model.load" else None)
        for key, name in named.items()
        if name and not os.path.isabs(name) and "://" not in name
    }


def devices_of(recipe: Recipe | None) -> dict[str, tuple[str, int]]:
    """Returns the device and ranks of each block that runs a model. RL's workers default to their stage's device."""
    found: dict[str, tuple[str, int]] = {}
    for key, block in blocks_of(Block, recipe):
        if hasattr(block, "device"):
            found[key] = block.device or found[key.rpartition(".")[0]][0], getattr(block, "ranks", None) or 1
    return found
