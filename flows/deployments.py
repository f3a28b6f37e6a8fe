"""A recipe's deployments, one for each of its flows: `serve` runs them on this machine, and `deploy` on work pools."""

import asyncio
import os
import re
import signal
import time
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
from prefect.client.schemas.filters import LogFilter
from prefect.deployments.runner import DeploymentApplyError, RunnerDeployment
from prefect.exceptions import ObjectLimitReached, ObjectNotFound, ObjectUnsupported
from prefect.runner import Runner
from prefect.schedules import Cron, Schedule
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType

from tokenloom.configs.blocks import Block
from tokenloom.configs.schema import Recipe, blocks_of, dated
from tokenloom.configs.settings import as_data
from tokenloom.errors import ChangedError, RecipeError, TokenloomError
from tokenloom.flows.mixture import repair
from tokenloom.flows.run import run
from tokenloom.flows.runtime.automations import (
    RESUME_SECONDS,
    notification_block,
    notify_failures,
    resume_crashes,
    watch_heartbeats,
)
from tokenloom.flows.runtime.containers import Jobs, JobSpec
from tokenloom.flows.runtime.deployed import wait_for_end
from tokenloom.flows.runtime.entry import HEARTBEAT_SECONDS
from tokenloom.flows.runtime.forms import ORDER_VARIABLE, ZONE_VARIABLE, as_text, shape_form
from tokenloom.flows.runtime.internals import parameter_schema_of
from tokenloom.flows.runtime.server import long_lived_api, named_api, named_url
from tokenloom.flows.runtime.summary import SUMMARY_OF
from tokenloom.flows.stages import flow_of
from tokenloom.redaction import redacted
from tokenloom.tasks.common.progress import warn
from tokenloom.tasks.common.tasks import TAG
from tokenloom.tasks.common.text import printable
from tokenloom.tasks.stages.checks import preflight
from tokenloom.tasks.stages.registry import stages_of
from tokenloom.tasks.stages.resolve import resolve

_LOG_SECONDS = 10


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

    def environment(self, recipe: Recipe) -> dict[str, str]:
        """Returns the variables of the process that runs a flow."""
        return {
            ZONE_VARIABLE: self.timezone,
            ORDER_VARIABLE: " ".join(key for key, _ in blocks_of(Block, recipe)),
            "PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(HEARTBEAT_SECONDS),
            "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
            "DO_NOT_TRACK": "1",
        }


@contextmanager
def _explaining_refusals() -> Iterator[None]:
    """Explains what the server refuses. Prefect Cloud limits the deployments, pools and automations of a plan."""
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
        warn(error.in_form_terms())
    os.environ.update(timing.environment(recipe))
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
    if not named_url():
        raise RecipeError(
            "`deploy` needs a Prefect server that the workers can reach. Set PREFECT_API_URL to it, or use "
            "`tokenloom serve` to run on this machine."
        )
    block = notification_block(notify) if notify else None
    with get_client(sync_client=True) as client:
        on_cpu, on_gpu = (each.prepare(client, timing.environment(recipe)) for each in (cpu, gpu))
        deployments, ids = [], list[UUID]()
        for flow, needs_gpu in _flows_of(recipe):
            jobs = on_gpu if needs_gpu else on_cpu
            deployments.append(_deployment(flow, recipe, timing, jobs))
            ids.append(deployments[-1].apply())  # type: ignore[arg-type]
            if jobs.pull_steps:
                client.update_deployment(ids[-1], DeploymentUpdate(pull_steps=jobs.pull_steps))
    _announce(deployments, ids, block, timing)
    for pool in dict.fromkeys((cpu.pool, gpu.pool)):
        print(f"Start a worker with: prefect worker start --pool {pool}")
    if "://" not in recipe.store:
        print(f"The store is the folder {recipe.store}, so every worker must have it at that path.")


@named_api()
def start(recipe: Recipe, deployment: str | None, restart: str | None) -> None:
    """Starts a run of the recipe on a deployment, and prints its log, which ends with its summary."""
    name = f"run/{deployment or _name_of(recipe)}"
    remedy = "Set PREFECT_API_URL to the server of `tokenloom serve` or `tokenloom deploy`."
    if not named_url():
        raise RecipeError(f"`start` needs a Prefect server. {remedy}")
    with get_client(sync_client=True) as client:
        try:
            parameters = {"recipe": as_text(as_data(recipe)), "restart": restart}
            made = client.create_flow_run_from_deployment(
                client.read_deployment_by_name(name).id, parameters=parameters
            )
        except ObjectNotFound:
            raise RecipeError(f"There is no deployment {name}. {remedy} Or name another with --deployment.") from None
        print(f"Started {get_current_settings().ui_url}/runs/flow-run/{made.id}. After Ctrl-C it goes on.", flush=True)
        lines: list[str] = []

        def show_log() -> None:
            for line in client.read_logs(LogFilter(flow_run_id={"any_": [made.id]}), offset=len(lines)):  # type: ignore[arg-type]
                lines.append(line.message)
                if line.name == "prefect.flow_runs":
                    print(printable(line.message, keep="\n"), flush=True)

        while (state := wait_for_end(client, made.id, show_log)[1]).is_crashed():
            time.sleep(3 * RESUME_SECONDS)  # in which the server schedules it again
            if client.read_flow_run(made.id).state_id == state.id:  # and not a later crash
                break
        if not state.is_completed():
            raise TokenloomError(f"The run ended as {state.name}. {state.message}")
        if not any(line.startswith(SUMMARY_OF) for line in lines):
            time.sleep(_LOG_SECONDS)  # logs are sent in the background
            show_log()


def _announce(deployments: Sequence[RunnerDeployment], ids: Sequence[UUID], block: UUID | None, timing: Timing) -> None:
    """Sets up the server's automations for new deployments, and says where to find them."""
    watch_heartbeats()
    resume_crashes(deployments[0].name, ids[0])
    # A stage that fails also fails `run`, so one notification is enough.
    notified = [id for id, each in zip(ids, deployments, strict=True) if each.flow_name in ("run", "repair")]
    notify_failures(deployments[0].name, notified, block)
    print(f"Deployments: {', '.join(each.full_name for each in deployments)}")
    if timing.cron:
        with get_client(sync_client=True) as client:
            is_active = all(each.active for each in client.read_deployment_schedules(ids[0]))
        paused = "" if is_active else ". It is paused: resume it in the UI."
        print(f"Schedule: {timing.cron}, in {timing.timezone}{paused}")
    else:
        print("There is no schedule. Start a run in the UI or with `tokenloom start`, or add --cron.")
    print(f"Prefect UI: {get_current_settings().ui_url}/deployments/deployment/{ids[0]}")


def _flows_of(recipe: Recipe) -> list[tuple[Flow[..., Any], bool]]:
    """Returns each flow to deploy, with whether it needs a GPU. `run` comes first."""
    stages = [(flow_of(stage.name), stage.needs_gpu) for stage in stages_of(recipe)]
    return [(run, False), *stages, *([(repair, False)] if recipe.mixture else [])]


def _deployment(flow: Flow[..., Any], recipe: Recipe, timing: Timing, jobs: JobSpec | None = None) -> RunnerDeployment:
    """Returns a flow's deployment, whose runs wait for their turn. Only that of `run` has the schedule."""
    name = _name_of(recipe)
    deployment = RunnerDeployment.from_flow(
        flow,
        name=name,
        schedules=timing.schedules() if flow is run else None,
        paused=False,
        concurrency_limit=1,
        parameters={"recipe": as_text(as_data(recipe))} | ({"deployments": name} if jobs and flow is run else {}),
        tags=[TAG, name],
        work_pool_name=jobs.pool if jobs else None,
        job_variables=jobs.variables if jobs else None,
        entrypoint_type=EntrypointType.MODULE_PATH,
        enforce_parameter_schema=False,  # the flow checks more, and also takes numbers as numbers
    )
    shape_form(parameter_schema_of(deployment), recipe)
    return deployment


def _name_of(recipe: Recipe) -> str:
    return re.sub("[{}]", "", recipe.name)
