"""An S3 server, a proxy that breaks requests to it, and temporary credentials that expire."""

import http.client
import json
import os
import re
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import s3fs
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from benchmarks.services.processes import Server, environment, free_ports, is_listening, require_program


@contextmanager
def endpoint(url):
    """Point this process and the commands that it starts at an S3 server."""
    with environment(AWS_ENDPOINT_URL=url):
        s3fs.S3FileSystem.clear_instance_cache()
        try:
            yield
        finally:
            s3fs.S3FileSystem.clear_instance_cache()


@contextmanager
def seaweed(folder):
    """SeaweedFS as the S3 server, with one bucket named `weed`. Its data survives a kill."""
    require_program("weed", "seaweedfs")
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
    files = {"AWS_CONFIG_FILE": str(folder / "config"), "AWS_SHARED_CREDENTIALS_FILE": str(folder / "absent")}
    with environment(AWS_ACCESS_KEY_ID=None, AWS_SECRET_ACCESS_KEY=None, **files), endpoint(proxy.url):
        try:
            yield proxy.issuer
        finally:
            proxy.issuer = None
