"""A recipe's deployments, one for each of its flows: `serve` runs them on this machine, and `deploy` on work pools."""

import asyncio
import os
import re
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import httpx
from prefect import Flow, get_client
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.deployments.runner import DeploymentApplyError, RunnerDeployment
from prefect.exceptions import ObjectLimitReached, ObjectUnsupported
from prefect.runner import Runner
from prefect.schedules import Cron, Schedule
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType

from tokenloom.configs.errors import ChangedError, RecipeError, redacted
from tokenloom.configs.schema import Recipe, dated
from tokenloom.flows.mixture import repair
from tokenloom.flows.run import run
from tokenloom.flows.runtime.containers import Jobs, Placement
from tokenloom.flows.runtime.entry import HEARTBEAT_SECONDS, TAG
from tokenloom.flows.runtime.forms import ZONE_VARIABLE
from tokenloom.flows.runtime.pools import notification_block, notify_failures, parameters_of, watch_heartbeats
from tokenloom.flows.runtime.server import long_lived_api, named_api
from tokenloom.tasks.common.progress import console
from tokenloom.tasks.common.remedies import in_form_terms
from tokenloom.tasks.stages.checks import preflight
from tokenloom.tasks.stages.registry import flow_of, stages_of
from tokenloom.tasks.stages.resolve import resolve


@dataclass(frozen=True)
class Timing:
    cron: str | None
    timezone: str

    def schedules(self) -> list[Schedule]:
        try:
            ZoneInfo(self.timezone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise RecipeError(f"--timezone {self.timezone} is unknown. Name one such as Europe/Paris.") from None
        try:
            return [Cron(self.cron, timezone=self.timezone)] if self.cron else []
        except ValueError:
            raise RecipeError(
                f"--cron {self.cron!r} is no cron expression. Give five fields in quotes, as in '0 2 * * *'."
            ) from None

    @property
    def environment(self) -> dict[str, str]:
        """The variables of the process that runs a flow."""
        return {
            ZONE_VARIABLE: self.timezone,
            "PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(HEARTBEAT_SECONDS),
            "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
            "DO_NOT_TRACK": "1",
        }


@contextmanager
def _explaining_refusals() -> Iterator[None]:
    """Prefect Cloud limits the deployments, pools and automations of each of its plans."""
    try:
        yield
    except (ObjectLimitReached, ObjectUnsupported, DeploymentApplyError, httpx.HTTPStatusError) as error:
        cause = error.__cause__ if isinstance(error, DeploymentApplyError) else error
        answer = getattr(getattr(cause, "http_exc", cause), "response", None)
        if answer is None or answer.status_code not in (401, 403, 422):
            raise
        raise RecipeError(
            redacted(f"Prefect refuses {answer.request.url.path.rpartition('/api')[2]}: {answer.text[:500]}\n")
            + "Correct what it names. If that is a limit of your Prefect Cloud plan, delete what you no longer use, "
            "change the plan, or set PREFECT_API_URL to a server of your own."
        ) from None


@_explaining_refusals()
def serve(recipe: Recipe, timing: Timing, notify: str | None, port: int) -> None:
    """Runs the recipe's deployments in processes of this machine, until Ctrl-C."""
    deployments = [_deployment(flow, recipe, timing) for flow, _ in _flows_of(recipe)]
    try:
        preflight(resolve(dated(recipe, datetime.now(ZoneInfo(timing.timezone)))), recipe.stages)
    except ChangedError as error:  # a custom run can mend that, and the next date has another name
        console.print(f"Warning: {in_form_terms(str(error))}")
    os.environ.update(timing.environment)
    with long_lived_api(port):
        block = notification_block(notify) if notify else None
        runner = Runner(name=deployments[0].name)
        _announce(deployments, [runner.add_deployment(each) for each in deployments], block, timing)  # type: ignore[misc]
        print("Serving. Stop with Ctrl-C, which also pauses the schedule.", flush=True)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            asyncio.run(runner.start())


@_explaining_refusals()
@named_api()
def deploy(recipe: Recipe, timing: Timing, notify: str | None, cpu: Jobs, gpu: Jobs) -> None:
    """Puts the recipe's deployments on work pools. Nothing of this machine is checked, since others do the work."""
    timing.schedules()
    if not get_current_settings().api.url:
        raise RecipeError(
            "`deploy` needs a Prefect server that the workers can reach. Set PREFECT_API_URL to it, or use "
            "`tokenloom serve` to run on this machine."
        )
    block = notification_block(notify) if notify else None
    with get_client(sync_client=True) as client:
        on_cpu, on_gpu = (each.prepare(client, timing.environment) for each in (cpu, gpu))
        deployments, ids = [], list[UUID]()
        for flow, needs_gpu in _flows_of(recipe):
            placed = on_gpu if needs_gpu else on_cpu
            deployments.append(_deployment(flow, recipe, timing, placed))
            ids.append(deployments[-1].apply())  # type: ignore[arg-type]
            if placed.pull_steps:
                client.update_deployment(ids[-1], DeploymentUpdate(pull_steps=placed.pull_steps))
    _announce(deployments, ids, block, timing)
    for pool in dict.fromkeys((cpu.pool, gpu.pool)):
        print(f"Start a worker with: prefect worker start --pool {pool}")
    if "://" not in recipe.store:
        print(f"The store is the folder {recipe.store}, so every worker must have it at that path.")


def _announce(deployments: Sequence[RunnerDeployment], ids: Sequence[UUID], block: UUID | None, timing: Timing) -> None:
    """Sets up the server's automations for new deployments, and says where to find them."""
    watch_heartbeats()
    # A stage that fails also fails `run`, so one notification is enough.
    notified = [id for id, each in zip(ids, deployments, strict=True) if each.flow_name in ("run", "repair")]
    notify_failures(deployments[0].name, notified, block)
    print(f"Deployments: {', '.join(each.full_name for each in deployments)}")
    if timing.cron:
        print(f"Schedule: {timing.cron}, in {timing.timezone}")
    else:
        print("There is no schedule. Start a run in the UI, or add --cron.")
    print(f"Prefect UI: {get_current_settings().ui_url}/deployments/deployment/{ids[0]}")


def _flows_of(recipe: Recipe) -> list[tuple[Flow[..., Any], bool]]:
    """Returns each flow to deploy, with whether it needs a GPU. `run` comes first."""
    stages = [(flow_of(stage.name), stage.needs_gpu) for stage in stages_of(recipe)]
    return [(run, False), *stages, *([(repair, False)] if recipe.mixture else [])]


def _deployment(
    flow: Flow[..., Any], recipe: Recipe, timing: Timing, placed: Placement | None = None
) -> RunnerDeployment:
    """A deployment runs once at a time, and only that of `run` has the schedule."""
    name = re.sub("[{}]", "", recipe.name)
    return RunnerDeployment.from_flow(
        flow,
        name=name,
        schedules=timing.schedules() if flow is run else None,
        paused=False,
        concurrency_limit=ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.ENQUEUE),
        parameters=parameters_of(recipe) | ({"deployments": name} if placed and flow is run else {}),
        tags=[TAG, name],
        work_pool_name=placed.pool if placed else None,
        job_variables=placed.variables if placed else None,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
