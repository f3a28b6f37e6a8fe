"""The jobs that Prefect's Kubernetes and Docker workers would start, from deployments on a real server."""

import asyncio
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from uuid import UUID

import httpx
import pytest
from manual import examples
from prefect import flow, get_client
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect_docker.worker import DockerWorker
from prefect_kubernetes.worker import KubernetesWorker
from prefect_world import poll
from support import cli, project, write_project

from tokenloom import TokenloomError
from tokenloom.flows.runtime.deployed import MOST_CRASHES, run_deployed
from tokenloom.tasks.stages.registry import stage_of

WORKERS = {"kubernetes": KubernetesWorker, "docker": DockerWorker}


@pytest.fixture
def deploy(world, tmp_path):
    write_project(tmp_path)

    def deployed(kind, *options, status=0):
        name = tmp_path.name[-20:].strip("_")
        if kind:
            template = WORKERS[kind].get_default_base_job_template()
            world.call("work_pools/", {"name": name, "type": kind, "base_job_template": template})
        pools = [f"--{each}-pool={name}" for each in ("cpu", "gpu")]
        return name, cli("deploy", "recipe.yaml", f"--set=name={name}", *pools, *options, status=status)

    return deployed


def job_of(world, deployment):
    async def render():
        async with get_client() as client:
            run = await client.read_flow_run(UUID(world.start(deployment)["id"]))
            pool, of = await client.read_work_pool(run.work_pool_name), await client.read_deployment(run.deployment_id)
        job = await WORKERS[pool.type].job_configuration.from_template_and_values(
            pool.base_job_template, of.job_variables
        )
        job.prepare_for_flow_run(run, of)
        return job

    with temporary_settings({PREFECT_API_URL: world.url}):
        return asyncio.run(render())


def test_a_kubernetes_job_has_its_image_its_gpus_its_secret_and_its_command(world, deploy):
    options = ["--cpu-image=t:cpu", "--gpu-image=t:gpu", "--gpus=2", "--secret=keys", "--gpu-variable=namespace=ml"]
    name, _ = deploy("kubernetes", *options, "--cpu-variable=env.AWS_REGION=north")
    deploy(None, *options, "--cpu-variable=env.AWS_REGION=north")  # the template now has its variables
    cpu, gpu = (job_of(world, f"{flow}/{name}").job_manifest for flow in ("materialize", "pretrain"))
    (on_cpu,), (on_gpu,) = (job["spec"]["template"]["spec"]["containers"] for job in (cpu, gpu))
    assert (on_cpu["image"], on_gpu["image"], gpu["metadata"]["namespace"]) == ("t:cpu", "t:gpu", "ml")
    assert on_gpu["resources"]["limits"] == {"nvidia.com/gpu": 2} and on_gpu["volumeMounts"]
    assert "nvidia" not in str(cpu) and "{{" not in str([cpu, gpu]) and "volumeMounts" not in on_cpu
    assert {"name": "AWS_REGION", "value": "north"} in on_cpu["env"]
    assert [each["resources"]["requests"]["memory"] for each in (on_cpu, on_gpu)] == ["2Gi", "16Gi"]
    assert gpu["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] == 90
    for container in (on_cpu, on_gpu):
        assert container["envFrom"] == [{"secretRef": {"name": "keys"}}]
        assert container["args"] == ["prefect", "flow-run", "execute"]


def test_a_docker_job_has_its_image_and_its_gpus(world, deploy):
    name, _ = deploy("docker", "--gpu-image=t:gpu", "--gpus=1")
    job = job_of(world, f"pretrain/{name}")
    assert (job.image, job.container_create_kwargs["device_requests"][0]["count"]) == ("t:gpu", 1)


def test_an_image_without_tokenloom_ends_its_run_with_the_remedy_and_a_retry_goes_on(world, deploy, tmp_path):
    assert "no image is named for the pool" in deploy("docker", "--set=pretrain=null")[1]
    name, output = deploy(None, "--cpu-image=it's:$new", "--gpu-image=t", "--set=pretrain=null")
    assert "Warning" not in output
    (programs := tmp_path / "bin").mkdir()
    for program in (shutil.which("sh"), Path(sys.executable).with_name("prefect")):
        (programs / Path(program).name).symlink_to(program)
    job = job_of(world, f"materialize/{name}")
    run = {"id": job.env["PREFECT__FLOW_RUN_ID"]}

    def container():
        world.call(f"flow_runs/{run['id']}/set_state", {"state": {"type": "PENDING"}, "force": True})
        subprocess.run(job.command.split(), env=os.environ | job.env | {"PATH": str(programs)}, check=False)
        return world.ended(run)["state"]

    message = f"The image it's:$new of the pool {name} has no Tokenloom. Build one from Tokenloom's Dockerfile"
    assert (state := container())["name"] == "Crashed" and state["message"].startswith(message)
    assert "Traceback" not in str(world.logs(run)) and not (tmp_path / "store").exists()
    (programs / "tokenloom").symlink_to(Path(sys.executable).with_name("tokenloom"))
    assert container()["name"] == "Completed"


def test_a_stage_whose_job_cannot_start_fails_its_parent_with_the_pools_name(world, deploy, tmp_path):
    name, _ = deploy("docker", "--cpu-image=t", "--gpu-image=t")
    with temporary_settings({PREFECT_API_URL: world.url}), ThreadPoolExecutor(1) as pool:
        parent = flow(lambda: run_deployed(f"materialize/{name}", stage_of(project(tmp_path), "mixture")))
        ended = pool.submit(copy_context().run, parent)
        for _ in range(MOST_CRASHES):
            (child,) = poll(
                lambda: [
                    each
                    for each in world.flow_runs("tiny-mixture")
                    if each["work_pool_name"] == name and each["state_type"] == "SCHEDULED"
                ]
            )
            world.call(
                f"flow_runs/{child['id']}/set_state", {"state": {"type": "CRASHED", "message": "No such image."}}
            )
        with pytest.raises(TokenloomError, match=f"before its flow began. No such image.\nRetry .* the pool {name} "):
            ended.result()


@pytest.mark.parametrize(
    ("refused", "detail"),
    [
        ("/api/work_pools/", "Your plan does not support hybrid or push work pools."),
        ("/api/deployments/", "You have reached the maximum number of deployments."),
        ("/api/automations/", "You have reached the maximum number of automations."),
    ],
)
def test_a_limit_of_prefect_cloud_is_explained(world, deploy, monkeypatch, refused, detail):
    class Cloud(BaseHTTPRequestHandler):
        """The real server, but for what Prefect Cloud refuses."""

        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if (self.command, self.path) == ("POST", refused):
                response = httpx.Response(403, json={"detail": detail})
            elif (self.command, self.path) == ("POST", "/api/automations/filter"):
                response = httpx.Response(200, json=[])
            else:
                headers = {"Content-Type": "application/json", "Authorization": self.headers["Authorization"]}
                response = httpx.request(self.command, world.ui + self.path, content=body, headers=headers, timeout=60)
            self.send_response(response.status_code)
            self.end_headers()
            self.wfile.write(response.content)

        do_GET = do_POST = do_PATCH = do_DELETE = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Cloud) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{server.server_port}/api")
        _, output = deploy(None, status=2)
        server.shutdown()
    assert detail in output and "a limit of your Prefect Cloud plan" in output


@pytest.mark.parametrize(
    ("kind", "option", "message"),
    [
        (None, "--gpu-image=t", "There is no work pool"),
        ("docker", "--secret=keys", "takes no --secret"),
        ("kubernetes", "--cpu-variable=namspace=a", "Did you mean `namespace`?"),
        ("kubernetes", "--gpu-variable=env.HF_TOKEN=abcdefgh", "HF_TOKEN holds a credential"),
    ],
)
def test_what_a_pool_would_ignore_or_show_is_refused_and_nothing_is_deployed(world, deploy, kind, option, message):
    name, output = deploy(kind, option, *["--cpu-image=t"] * (not kind), status=2)
    assert message in output and "abcdefgh" not in output
    assert name not in {each["name"] for each in world.call("deployments/filter")}


def test_the_manuals_prefect_yaml_deploys(world, tmp_path):
    ((_, text),) = examples("yml", "clusters.md")
    (tmp_path / "prefect.yaml").write_text(text)
    template = KubernetesWorker.get_default_base_job_template()
    world.call("work_pools/", {"name": "gpu", "type": "kubernetes", "base_job_template": template})
    subprocess.run([sys.executable, "-P", "-m", "prefect", "--no-prompt", "deploy", "--all"], check=True)
    assert "registry.example/tokenloom:gpu" in str(job_of(world, "run/my-coder").job_manifest)
