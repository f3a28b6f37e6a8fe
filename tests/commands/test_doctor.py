"""The command against servers of the test's own, and single checks in this process."""

import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from prefect.settings import PREFECT_API_URL, PREFECT_HOME, temporary_settings
from support import RECIPE, cli, project, write_project

from benchmarks.services.hub import HubServer, fineweb_file
from benchmarks.services.processes import free_ports
from tokenloom import RecipeError, load_recipe
from tokenloom.cli import doctor
from tokenloom.redaction import redacted
from tokenloom.storage.store import Store
from tokenloom.tasks.sandbox import grader

ON_HUB = "mixture.sources.web.dataset.hub=org/pages"


@pytest.fixture(autouse=True)
def no_keys_of_the_developer(tmp_path, monkeypatch):
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setenv("PREFECT_CLIENT_MAX_RETRIES", "0")


@pytest.fixture
def hub():
    with HubServer() as server:
        server.publish("org/pages", {"a.parquet": fineweb_file(["a"])}, gated_by="a-secret-of-the-hub")
        yield server


def run_doctor(*arguments, **options):
    output = cli("doctor", "--json", "--timeout", 600, *arguments, **options)
    lines = [json.loads(line) for line in output.splitlines() if not line.startswith("Error: ")]
    return output, {line["check"]: f"{line['outcome']}: {line['text']}" for line in lines}


@pytest.mark.slow
@pytest.mark.usefixtures("needs_isolation")
def test_a_sound_machine_passes_without_asking_the_hub_or_leaving_a_file(tmp_path, hub):
    _, found = run_doctor("quickstart", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    outcomes = {name: text.partition(":")[0] for name, text in found.items() if not text.startswith("unused")}
    assert outcomes == {"store": "ok", "files": "ok", "GPU": "warning", "sandbox": "ok", "Prefect": "ok"}
    assert (hub.log, os.listdir(tmp_path)) == ([], [])


@pytest.mark.slow
def test_every_failure_has_its_remedy_and_none_shows_a_credential(tmp_path, hub):
    (port,), secret = free_ports(1), "hunter2-hunter2"
    (tmp_path / "torch.py").write_text("raise SystemExit('a recipe without a model needs no torch')")
    environment = {
        "AWS_ENDPOINT_URL": f"http://me:{secret}@127.0.0.1:{port}",
        "HF_TOKEN": secret,
        "PREFECT_API_URL": f"http://me:another-{secret}@127.0.0.1:{port}/api",
        "PYTHONPATH": str(tmp_path),
    }
    settings = ("store=s3://bucket", "pretrain=null", ON_HUB, "mixture.sources.code.dataset.files=gone/*.parquet")
    flags = [word for each in settings for word in ("--set", each)]
    output, found = run_doctor(write_project(tmp_path), *flags, env=environment, status=1)
    assert "These checks failed: store, files, Hub, Prefect." in output
    assert "hunter2" not in output and "another" not in output
    assert "AWS_ENDPOINT_URL names it" in found["store"]
    assert found["credentials"] == "ok: S3's keys come from the environment. The Hub has a token."
    assert "mixture.sources.code.dataset: " in found["files"] and "Correct `dataset.files`" in found["files"]
    assert "mixture.sources.web.dataset: The data set org/pages is gated. Accept" in found["Hub"]
    assert f"http://***@127.0.0.1:{port}/api does not answer" in found["Prefect"]
    assert found["GPU"].startswith("unused")


def test_a_check_that_hangs_is_stopped_and_has_failed(monkeypatch):
    monkeypatch.setattr(doctor, "CHECKS", {"store": doctor.CHECKS["store"]})
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        ((_, finding),) = doctor.examine(load_recipe("quickstart", ["store=s3://bucket"]), 1)
    assert finding.outcome == "failed"
    assert finding.text.startswith("No answer within 1 s. Check `store`")


@pytest.mark.parametrize(
    "text",
    [
        "refused the key from-the-environment",
        "Illegal header value b'Bearer from-a-file\\n'",
        "Invalid header value b'AWS4-HMAC-SHA256 Credential=from-a-file/2026/s3, Signature=abc'",
        "no answer from https://me:from@a-file@host/api",
        f"hf_{'from' * 8} is not valid",
    ],
)
def test_a_credential_that_a_library_quotes_is_hidden(monkeypatch, text):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "from-the-environment\n")
    assert "from-" not in redacted(text) and "fromfrom" not in redacted(text) and "a-file" not in redacted(text)
    assert "***" in redacted(text)


def test_the_words_basic_and_bearer_hide_only_a_credential():
    for text in ("Visual Basic samples/a.png cannot be read", "No file: 'Basic 6.0/Bearer Bonds_2026/a.csv'"):
        assert redacted(text) == text
    assert redacted("Authorization: Basic bWU6bWluZQ== was refused") == "Authorization: Basic *** was refused"


def test_a_store_is_written_to_and_left_as_it_was(tmp_path, store):
    assert doctor.store(project(tmp_path, f"store={store.url}")).outcome == "ok"
    assert store.keys("") == []


def test_a_store_that_cannot_be_used_is_explained(tmp_path, bucket, monkeypatch):
    with pytest.raises(Exception, match=r"Not a directory.*\nSet `store` to a folder"):
        doctor.store(project(tmp_path, f"store={tmp_path}/recipe.yaml/store"))
    with pytest.raises(RecipeError, match="Check that the bucket exists"):
        doctor.store(project(tmp_path, f"store={bucket}-absent"))
    monkeypatch.setattr(Store, "create", lambda self, key, data: self.write(key, data) and self.read(key))
    with pytest.raises(RecipeError, match="ignores conditional writes"):
        doctor.store(project(tmp_path, f"store={bucket}"))


@pytest.mark.usefixtures("hub")
def test_credentials_that_are_needed_and_absent_are_named(tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(RecipeError, match=r"no credentials for s3://bucket/a\. Set AWS_ACCESS_KEY_ID"):
        doctor.credentials(project(tmp_path, "mixture.sources.web.dataset.files=s3://bucket/a"))
    finding = doctor.credentials(project(tmp_path, ON_HUB))
    assert finding.outcome == "warning" and "Set HF_TOKEN" in finding.text


def test_the_hub_is_asked_for_each_set_and_model_but_for_no_file(tmp_path, hub, monkeypatch):
    hub.publish("org/model", {}, gated_by="a-secret-of-the-hub")
    with pytest.raises(RecipeError, match=r"model\.load: org/model is gated\. Accept"):
        doctor.hub(project(tmp_path, "model.load=org/model"))
    monkeypatch.setenv("HF_TOKEN", "a-secret-of-the-hub")
    assert (
        doctor.hub(project(tmp_path, ON_HUB, "model.load=org/model")).text == "Found org/pages (files: 1), org/model."
    )
    with pytest.raises(RecipeError, match=r"vlm\.encoder: google/siglip.* the Hub has no such model\. Correct"):
        doctor.hub(project(tmp_path, "vlm.dataset.files=a.jsonl"))
    hub.publish("org/problems", {"test.jsonl": b"{}"})
    assert "org/problems (files: 1)" in doctor.hub(project(tmp_path, "evaluate.sets.own.hub=org/problems")).text
    hub.fail("api", 503, times=None)
    with pytest.raises(RecipeError, match=r"\(503 Service Unavailable\)\. Check the network"):
        doctor.hub(project(tmp_path, "mixture.tokenizer.load=org/model"))
    assert hub.count("resolve") == 0


def test_folders_are_counted_and_a_pattern_that_matches_none_fails(tmp_path):
    recipe = project(tmp_path, f"mixture.sources.web.dataset.folders={tmp_path}/repos/*")
    with pytest.raises(RecipeError, match=r"mixture\.sources\.web\.dataset: .*repos/\* matches nothing"):
        doctor.files(recipe)
    for name in "ab":
        (tmp_path / "repos" / name).mkdir(parents=True)
    assert doctor.files(recipe).text.endswith("Folders: 2.")


def test_a_gpu_that_the_recipe_names_must_be_there(tmp_path):
    with pytest.raises(RecipeError, match=r"rl\.sampler: The recipe asks for the device cuda:99"):
        doctor.gpu(project(tmp_path, "rl.dataset.files=a.jsonl", "rl.sampler.device=cuda:99"))


def test_a_sandbox_that_does_not_confine_fails_unless_the_recipe_opts_out(tmp_path, monkeypatch):
    monkeypatch.setattr(grader, "PROBE", "def isolated(): return False")
    with pytest.raises(RecipeError, match=r"Landlock enabled.*`rl\.sandbox\.isolation: none`"):
        doctor.sandbox(project(tmp_path, "rl.dataset.files=a.jsonl"))
    assert doctor.sandbox(project(tmp_path, "rl.dataset.files=a", "rl.sandbox.isolation=none")).outcome == "warning"


def test_a_real_prefect_server_passes_and_its_address_without_the_api_does_not(api):
    with temporary_settings({PREFECT_API_URL: api.url}):
        assert doctor.prefect(None).text.startswith(f"The server at {api.url} answers. It has Prefect 3.")
    with temporary_settings({PREFECT_API_URL: api.url.removesuffix("/api")}), pytest.raises(RecipeError) as raised:
        doctor.prefect(None)
    assert "(it ends in /api)" in str(raised.value)


def test_a_prefect_server_that_wants_a_password_and_a_home_that_is_a_file_are_explained(tmp_path):
    class Refuse(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(401)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        named = temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{server.server_port}/api"})
        with named, pytest.raises(RecipeError, match=r"status 401\. Set PREFECT_API_AUTH_STRING"):
            doctor.prefect(None)
        server.shutdown()
    (tmp_path / "file").write_text(RECIPE)
    with temporary_settings({PREFECT_HOME: tmp_path / "file"}), pytest.raises(RecipeError, match="Set PREFECT_HOME"):
        doctor.prefect(None)


def test_an_extra_that_the_recipe_needs_is_named(tmp_path, monkeypatch):
    recipe = project(tmp_path, "vlm.dataset.files=a.jsonl", "pretrain.wandb=project")
    assert doctor.extras(recipe).text == "Installed: vision, wandb."
    monkeypatch.setattr(doctor, "find_spec", lambda name: name != "PIL")
    with pytest.raises(RecipeError, match=r"pip install '\.\[vision\]'"):
        doctor.extras(recipe)
