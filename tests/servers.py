"""Real servers on loopback ports, which tests start, kill and start again."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import psutil
import pytest
import s3fs
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from support import command, is_alive, require_server_mark, wait_for


def free_ports(count):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def kill_tree(root):
    if root.poll() is None:
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        root.wait()


class Server:
    """A process that is killed, with its children, when the block ends."""

    def __init__(self, words, is_ready=lambda: True, **options):
        self.command, self.is_ready, self.options = list(map(str, words)), is_ready, options

    def start(self):
        require_server_mark()
        self.process = psutil.Popen(self.command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **self.options)
        try:
            wait_for(lambda: self.process.poll() is not None or self.is_ready())
            assert self.process.poll() is None, f"{self.command} ended at once"
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self, *_):
        kill_tree(self.process)

    __enter__, __exit__ = start, kill


class Running:
    """A Tokenloom command in the background. No process of its outlives the block."""

    def __init__(self, *arguments, env=None):
        self._output = tempfile.TemporaryFile("a+")  # noqa: SIM115
        streams = {"stdout": self._output, "stderr": self._output}
        self.process = psutil.Popen(
            command(*arguments), env=os.environ | {"PYTHONFAULTHANDLER": "1"} | (env or {}), **streams
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._output:
            kill_tree(self.process)

    def output(self):
        return os.pread(self._output.fileno(), 2**20, 0).decode(errors="replace")

    def wait_for(self, condition):
        wait_for(lambda: self.process.poll() is not None or condition())
        assert self.process.poll() is None, self.output()

    def workers(self):
        """The local workers, which are the children of the fork server."""
        return [worker for child in self.process.children() for worker in child.children() if is_alive(worker)]

    def finish(self, status=0):
        if psutil.wait_procs([self.process], timeout=600)[1]:
            self.process.send_signal(signal.SIGABRT)  # prints where each thread hangs
        assert self.process.wait() == status, self.output()
        assert "Traceback" not in self.output(), self.output()
        return self.output()


@contextmanager
def endpoint(url):
    """Point this process and the commands that it starts at an S3 server."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", url)
        s3fs.S3FileSystem.clear_instance_cache()
        try:
            yield
        finally:
            s3fs.S3FileSystem.clear_instance_cache()


@contextmanager
def moto():
    (port,) = free_ports(1)
    with Server([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], lambda: is_listening(port)):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def seaweed(folder):
    """SeaweedFS as the S3 server, with one bucket named `weed`. Its data survives a kill."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on PATH (conda-forge: seaweedfs)")
    folder.mkdir()
    keys = {"accessKey": os.environ["AWS_ACCESS_KEY_ID"], "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    words = [
        *("weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.max=200", "-s3", "-s3.port.iceberg=0"),
        *(f"-s3.config={folder}/s3.json", *(f"-{name}={port}" for name, port in ports.items())),
    ]
    with (
        Server(words, lambda: is_listening(ports["s3.port"]), cwd=folder) as server,
        endpoint(f"http://127.0.0.1:{ports['s3.port']}"),
    ):
        s3fs.S3FileSystem().mkdir("weed")
        yield server


@contextmanager
def postgres(folder):
    """Yields the URL of an empty database, as Prefect takes it."""
    if not shutil.which("initdb"):
        pytest.skip("needs PostgreSQL's `initdb` on PATH (conda-forge: postgresql)")
    (port,), password = free_ports(1), uuid.uuid4().hex
    as_user = [] if os.getuid() else ["unshare", "--map-user=1"]  # it refuses to run as root
    (secret := folder.with_suffix(".password")).write_text(password)
    options = ["--username=prefect", "--auth=scram-sha-256", f"--pwfile={secret}", "--encoding=UTF8", "--no-sync"]
    subprocess.run([*as_user, "initdb", *options, folder], check=True, capture_output=True)
    ready = ["pg_isready", "--quiet", "--host=127.0.0.1", f"--port={port}"]
    words = [*as_user, "postgres", "-D", folder, "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
    with Server(words, lambda: not subprocess.call(ready)):
        yield f"postgresql+asyncpg://prefect:{password}@127.0.0.1:{port}/postgres"


class Proxy(ThreadingHTTPServer):
    """Stands before an S3 server. `fault(method, path)` gives what a request meets, or None.

    A status, a status with an S3 code, or the bytes of a 200 are answered. "cut" hangs up half-way through the
    request's body. "lost" passes the request on and drops the answer.
    """

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.url = urlsplit(upstream).netloc, f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda method, path: None
        self.requests, self.header_names = [], set()
        self.issuer = None
        self.dropped_headers = {"Expect"}
        """With `If-None-Match`, the server ignores conditional writes. That needs moto, which checks no signature."""

    def handle_error(self, *_):
        """Killed clients are expected."""


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        self.server.requests.append((self.command, self.path))
        self.server.header_names.update(map(str.lower, self.headers))
        fault, length = self.server.fault(self.command, self.path), int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length // 2 if fault == "cut" else length)
        if isinstance(fault, int):
            code = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown", 507: "StorageFull"}[fault]
            return self.refuse(fault, code, self.responses[fault][0])
        if isinstance(fault, bytes):
            return self.answer(200, [("Content-Length", len(fault))], fault)
        if isinstance(fault, tuple):
            return self.refuse(*fault, self.responses[fault[0]][0])
        self.close_connection = fault is not None
        if fault == "cut" or len(body) < length:
            return None
        headers = {name: value for name, value in self.headers.items() if name not in self.server.dropped_headers}
        if issuer := self.server.issuer:
            if issuer.refuses(headers):
                return self.refuse(400, "ExpiredToken", "The provided token has expired.")
            headers = issuer.signed_for_upstream(self.command, self.server.url + self.path, headers, body)
        upstream = http.client.HTTPConnection(self.server.upstream)
        upstream.request(self.command, self.path, body, headers)
        response = upstream.getresponse()
        content = response.read()
        upstream.close()
        return None if fault == "lost" else self.answer(response.status, response.getheaders(), content)

    def refuse(self, status, code, message):
        error = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
        self.answer(status, [("Content-Length", len(error))], error)

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            if name != "Connection":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


@contextmanager
def proxy_before(upstream):
    with Proxy(upstream) as proxy, endpoint(proxy.url):
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


class Issuer:
    """Gives out temporary AWS credentials through `credential_process`, which the proxy accepts until they expire."""

    def __init__(self, folder, seconds):
        self._folder, self._seconds, self._generation = folder, seconds, 0
        self._upstream = Credentials(os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"])
        self.refused = 0
        """How many requests were answered with ExpiredToken."""
        (folder / "issue.sh").write_text(
            'cd "$(dirname "$0")"\nif mv failure failed 2> /dev/null; then . ./failed; else cat credentials.json; fi\n'
        )
        (folder / "config").write_text(f"[default]\ncredential_process = sh {folder}/issue.sh\n")
        self.issue()

    @property
    def key(self):
        return f"ASIA{self._generation:016d}"

    def issue(self):
        """Let `credential_process` give the key that the proxy accepts."""
        until = datetime.now(UTC) + timedelta(seconds=self._seconds)
        keys = {"AccessKeyId": self.key, "SecretAccessKey": "temporary", "SessionToken": f"session-{self.key}"}
        (draft := self._folder / "draft").write_text(
            json.dumps({"Version": 1, **keys, "Expiration": until.isoformat()})
        )
        draft.replace(self._folder / "credentials.json")

    def expire(self, renew=True):
        """Answer the keys given out so far with ExpiredToken, before their stated time. `renew` issues new ones."""
        self._generation += 1
        if renew:
            self.issue()

    def fail_once(self, shell="echo 'the token service is busy' >&2; exit 1"):
        """Let the next call of `credential_process` run this instead."""
        (self._folder / "failure").write_text(shell)

    def refuses(self, headers):
        is_old = re.search(r"Credential=(\w+)/", headers["Authorization"])[1] != self.key
        self.refused += is_old
        return is_old

    def signed_for_upstream(self, method, url, headers, body):
        """The server behind the proxy knows only its own key."""
        kept = {name: value for name, value in headers.items() if name.lower() != "x-amz-security-token"}
        request = AWSRequest(method, url, kept, body)
        S3SigV4Auth(self._upstream, "s3", "us-east-1").add_auth(request)
        return dict(request.headers)


@contextmanager
def temporary_credentials(proxy, folder, seconds=12 * 3600):
    """This process and the commands that it starts get their keys from an `Issuer`. Start the S3 server before.

    With under ten minutes as their lifetime in `seconds`, the client refreshes them for every request.
    """
    folder.mkdir()
    proxy.issuer = Issuer(folder, seconds)
    with pytest.MonkeyPatch.context() as patch, endpoint(proxy.url):
        patch.delenv("AWS_ACCESS_KEY_ID")
        patch.delenv("AWS_SECRET_ACCESS_KEY")
        patch.setenv("AWS_CONFIG_FILE", str(folder / "config"))
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(folder / "absent"))
        try:
            yield proxy.issuer
        finally:
            proxy.issuer = None


@contextmanager
def dask_scheduler(folder):
    """Yields the server, whose `address` is set."""
    port, dashboard = free_ports(2)
    words = [sys.executable, "-m", "distributed.cli.dask_scheduler", "--host", "127.0.0.1", "--port", port]
    options = ["--no-dashboard", "--dashboard-address", f"127.0.0.1:{dashboard}"]
    with Server([*words, *options], lambda: is_listening(port), cwd=folder) as server:
        server.address = f"tcp://127.0.0.1:{port}"
        yield server


def dask_worker(scheduler, folder, env=None, threads=1, python=(sys.executable,)):
    """A worker with no nanny to replace it, which keeps its temporary files in a folder of its own."""
    folder.mkdir()
    words = [
        *python,
        "-m",
        "distributed.cli.dask_worker",
        scheduler.address,
        "--host",
        "127.0.0.1",
        "--nthreads",
        threads,
    ]
    options = ["--no-nanny", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--name", folder.name]
    own = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"} | {"TMPDIR": str(folder)}
    return Server([*words, *options], cwd=folder, env=own | (env or {}))
