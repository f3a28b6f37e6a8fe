"""What `deploy` gives the jobs of a work pool: an image, GPUs, a Kubernetes secret, and any other job variables.

A container's job also checks its image first, since no code of ours can report that Tokenloom is missing there.
"""

import json
import shlex
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate, WorkPoolUpdate
from prefect.client.schemas.objects import WorkPool
from prefect.exceptions import ObjectNotFound
from prefect.workers.process import ProcessWorker

from tokenloom.configs.loader import parse_setting, suggestion
from tokenloom.errors import RecipeError
from tokenloom.redaction import is_secret, redacted
from tokenloom.tasks.common.progress import warn

_REFERENCE = "{{ prefect.blocks."
_SHARED_MEMORY = "8g"  # NCCL's ranks talk through /dev/shm, which a container keeps to 64 MB
# A pod that requests nothing is the first to be evicted. These are for one without GPUs, and one with.
_REQUESTS = ({"cpu": "1", "memory": "2Gi"}, {"cpu": "4", "memory": "16Gi"})
_GRACE = "terminationGracePeriodSeconds"
_GRACE_SECONDS = 90  # Prefect reschedules the run, and then gives its flow 30 s to store a checkpoint
_CONTAINER_POOLS = ("docker", "kubernetes")
_IMAGE_CHECK = (
    "command -v tokenloom && exit; "
    'prefect api POST "/flow_runs/$PREFECT__FLOW_RUN_ID/set_state" --data "$CRASH"; echo "$MESSAGE" >&2; exit 1'
)


@dataclass(frozen=True)
class JobSpec:
    """Where a deployment's runs go, and what Prefect does there before it loads the flow."""

    pool: str
    variables: dict[str, Any]
    pull_steps: list[dict[str, Any]]


@dataclass(frozen=True)
class Jobs:
    """The jobs of one pool. `variables` are as typed, KEY=VALUE with dots in the key."""

    kind: Literal["cpu", "gpu"]
    pool: str
    image: str | None = None
    gpus: int | None = None
    secret: str | None = None
    variables: Sequence[str] = ()

    def prepare(self, client: SyncPrefectClient, environment: dict[str, str]) -> JobSpec:
        """Makes the pool ready for these jobs. A pool that is absent becomes one of processes."""
        found: dict[str, Any] = {"env": dict(environment)}
        for text in self.variables:
            ((key, value),) = parse_setting(text).items()
            found[key] = found[key] | value if isinstance(found.get(key), dict) and isinstance(value, dict) else value
        if self.variables:
            _refuse_credentials(found)
        pool = self._pool(client)
        template = deepcopy(pool.base_job_template)
        found |= {"image": self.image} if self.image else {}
        if pool.type == "kubernetes":
            found = self._for_kubernetes(template, found) | found
        elif self.secret or (self.gpus and pool.type != "docker"):
            option = "--secret" if self.secret else "--gpus"
            raise RecipeError(f"The pool {pool.name} is of the type {pool.type}, which takes no {option}. Remove it.")
        elif self.gpus:
            wanted = {"device_requests": [{"count": self.gpus, "capabilities": [["gpu"]]}], "shm_size": _SHARED_MEMORY}
            found["container_create_kwargs"] = wanted | found.get("container_create_kwargs", {})
        known = template.get("variables", {}).get("properties", {})
        if unknown := [key for key in found if key not in known and key != "env"]:  # Prefect would ignore it
            raise RecipeError(
                f"The {pool.type} pool {pool.name} has no job variable `{unknown[0]}`.{suggestion(unknown[0], known)} "
                f"It has {', '.join(known)}."
            )
        if template != pool.base_job_template:
            client.update_work_pool(pool.name, WorkPoolUpdate(base_job_template=template))
        defaults = {key: each.get("default") for key, each in known.items()}
        return JobSpec(self.pool, found, self._image_check(defaults | found) if pool.type in _CONTAINER_POOLS else [])

    def _image_check(self, variables: dict[str, Any]) -> list[dict[str, Any]]:
        """Returns a step that ends a run with the cause and the remedy, in place of the traceback of an import."""
        remedy = f"Build one from Tokenloom's Dockerfile, and deploy again with --{self.kind}-image."
        if not (image := variables.get("image")):
            warn(f"no image is named for the pool {self.pool}, and Prefect's own has no Tokenloom. {remedy}")
        if variables.get("command"):  # which may find Tokenloom in a way of its own
            return []
        message = f"The image {f'{image} ' if image else ''}of the pool {self.pool} has no Tokenloom. {remedy}"
        crash = json.dumps({"state": {"type": "CRASHED", "message": message}})
        step = {"script": shlex.join(["sh", "-c", _IMAGE_CHECK]), "env": {"MESSAGE": message, "CRASH": crash}}
        return [{"prefect.deployments.steps.run_shell_script": step | {"stream_output": False}}]

    def _pool(self, client: SyncPrefectClient) -> WorkPool:
        template = ProcessWorker.get_default_base_job_template()
        try:
            wanted = WorkPoolCreate(name=self.pool, type="process", base_job_template=template)
        except ValueError:
            raise RecipeError(f"{self.pool!r} cannot name a work pool. Use letters, digits and dashes.") from None
        try:
            return client.read_work_pool(self.pool)
        except ObjectNotFound:
            if self.image:
                raise RecipeError(
                    f"There is no work pool {self.pool} to run the image. Create it with `prefect work-pool create "
                    f"{self.pool} --type kubernetes`, or `--type docker`."
                ) from None
            return client.create_work_pool(wanted)

    def _for_kubernetes(self, template: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """Prefect's template has no place for GPUs, a secret or grace, so it gets variables that others leave unset."""
        found: dict[str, Any] = {}
        try:
            pod = template["job_configuration"]["job_manifest"]["spec"]["template"]["spec"]
            container, variables = pod["containers"][0], template["variables"]["properties"]

            def place(within: dict[str, Any], key: str, name: str, kind: str, value: Any) -> None:
                if within.setdefault(key, f"{{{{ {name} }}}}") != f"{{{{ {name} }}}}":
                    raise RecipeError(f"The template of the pool {self.pool} sets {key} itself. Remove the option.")
                variables.setdefault(name, {"title": name, "type": kind})
                found[name] = value

            for kind, request in _REQUESTS[bool(self.gpus)].items():
                names = f"{kind}_request", f"{kind}_limit"  # a limit is also the request
                if names[0] in variables and not any(
                    given.get(name) or variables.get(name, {}).get("default") for name in names
                ):
                    found[names[0]] = request
            if pod.get(_GRACE, "{{ grace_seconds }}") == "{{ grace_seconds }}":
                place(pod, _GRACE, "grace_seconds", "integer", _GRACE_SECONDS)
            if self.gpus:
                limits = container.setdefault("resources", {}).setdefault("limits", {})
                place(limits, "nvidia.com/gpu", "gpus", "integer", self.gpus)
            if self.gpus and self.gpus > 1 and pod.get("volumes", "{{ volumes }}") == "{{ volumes }}":
                place(pod, "volumes", "volumes", "array", [{"name": "shm", "emptyDir": {"medium": "Memory"}}])
                place(container, "volumeMounts", "volume_mounts", "array", [{"name": "shm", "mountPath": "/dev/shm"}])
            if self.secret:
                place(container, "envFrom", "env_from", "array", [{"secretRef": {"name": self.secret}}])
        except (LookupError, TypeError, AttributeError):
            if not (self.gpus or self.secret):
                return {}
            raise RecipeError(
                f"The template of the pool {self.pool} has no container as Prefect's own has. Set its GPUs and its "
                "secret there, and deploy without --gpus and --secret."
            ) from None
        return found


def _refuse_credentials(variables: dict[str, Any]) -> None:
    """Job variables are shown in the UI. A reference to a block is resolved only by the worker."""
    environment = variables["env"] if isinstance(variables["env"], dict) else {}
    named = [
        name for name, value in environment.items() if is_secret(name, str(value)) and _REFERENCE not in str(value)
    ]
    if named or redacted(text := json.dumps(variables, default=str)) != text:
        raise RecipeError(
            f"{named[0] if named else 'A job variable'} holds a credential, which Prefect's UI would show. Use "
            "--secret on Kubernetes, or a Secret block, as in env.HF_TOKEN='\"{{ prefect.blocks.secret.hf }}\"'."
        )
