"""A local stand-in for the Hugging Face Hub and its file host, for the real client to talk to.

with HubServer() as hub:  # this process and its children now use it
    hub.publish_nanocoder(repositories(), texts())
    hub.fail("resolve", 429, times=2)
    hub.fail("host", "cut", times=None, every=3)
    hub.fail("host", 403, every=5)  # the CDN refuses its fifth request from now, and no other
    ...
    assert hub.count("api") == 4
"""

import hashlib
import io
import json
import os
import re
import sys
import tempfile
import threading
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import constants

STACK_NAME, FINEWEB_NAME = "HuggingFaceCode/stack-v3-train", "HuggingFaceFW/fineweb-edu"
PAGE_ENTRIES = 1000


def _fields(kind, names):
    return [(name, kind) for name in names.split()]


_GITHUB = pa.struct(
    _fields(pa.string(), "branch repo_created_at forked_from")
    + _fields(pa.bool_(), "is_fork is_org_owned")
    + _fields(pa.int32(), "commit_count stars forks issues pull_requests")
)
_FILE = pa.struct(
    [
        *_fields(pa.string(), "content_id content file_path language license_type"),
        ("size_bytes", pa.int32()),
        ("file_timestamp", pa.int64()),
        ("is_vendor", pa.bool_()),
        ("detected_licenses", pa.list_(pa.string())),
    ]
)
STACK = pa.schema(
    [
        *_fields(pa.string(), "repo_path commit_id"),
        *_fields(pa.int64(), "repo_id num_files"),
        ("github_metadata", _GITHUB),
        ("files", pa.list_(_FILE)),
    ]
)
FINEWEB = pa.schema(
    _fields(pa.string(), "text id dump url file_path language")
    + _fields(pa.float64(), "language_score score")
    + _fields(pa.int64(), "token_count int_score")
)


def _sha1(text):
    return hashlib.sha1(text.encode()).hexdigest()


def parquet_bytes(table, **options):
    """Without Arrow's own copy of the schema, as other writers leave it."""
    pq.write_table(table, file := io.BytesIO(), store_schema=False, **options)
    return file.getvalue()


def stack_file(repositories, group_rows=4, **options):
    """A file of The Stack v3, from {repository: {path: content}}."""
    alike = {"language": "Python", "license_type": "permissive", "is_vendor": False, "detected_licenses": ["MIT"]}
    rows = [
        {
            "repo_path": name,
            "commit_id": _sha1(name),
            "num_files": len(files),
            "github_metadata": {"branch": "main", "is_fork": False, "stars": len(name)},
            "files": [
                alike | {"content_id": _sha1(text), "content": text, "file_path": path, "size_bytes": len(text)}
                for path, text in files.items()
            ],
        }
        for name, files in repositories.items()
    ]
    return parquet_bytes(pa.Table.from_pylist(rows, STACK), row_group_size=group_rows, **options)


def fineweb_file(texts, group_rows=10, **options):
    alike = {"dump": "CC-MAIN-2024-10", "language": "en", "language_score": 0.9, "score": 3.25, "int_score": 3}
    rows = [
        alike | {"text": text, "id": f"<urn:uuid:{_sha1(text)}>", "url": f"https://example.org/{_sha1(text)[:12]}"}
        for text in texts
    ]
    return parquet_bytes(pa.Table.from_pylist(rows, FINEWEB), row_group_size=group_rows, **options)


def config(name, **splits):
    """An entry of a card's `configs`, from each split's glob."""
    return {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in splits.items()]}


FINEWEB_CONFIGS = [
    config("default", train="data/*/*"),
    *(config(f"sample-{size}", train=f"sample/{size}/*") for size in ("10BT", "100BT", "350BT")),
    *(config(f"CC-MAIN-2024-{week:02d}", train=f"data/CC-MAIN-2024-{week:02d}/*") for week in range(110)),
]


@dataclass
class Request:
    """`kind` is `api`, `resolve` (what the Hub counts as a file request) or `host`. `range` ends past its last byte."""

    kind: str
    path: str
    range: tuple[int, int] | None
    token: str | None
    status: int = 0


@dataclass
class _Fault:
    kind: str
    fault: int | str
    times: int | None
    every: int
    seconds: int
    path: str
    seen: int = 0

    def strikes(self, request):
        if request.kind != self.kind or self.path not in request.path or self.times == 0:
            return False
        self.seen += 1
        if self.seen % self.every:
            return False
        self.times = self.times and self.times - 1
        return True


@dataclass
class _Revision:
    files: dict[str, bytes]
    configs: list | None
    gone: int | None = None


@dataclass
class _Repository:
    token: str | None = None
    branches: dict[str, str] = field(default_factory=dict)
    revisions: dict[str, _Revision] = field(default_factory=dict)


class _Refusal(Exception):
    def __init__(self, status, code=None, headers=None):
        self.status, self.headers = status, (headers or {}) | ({"X-Error-Code": code} if code else {})


class HubServer:
    def __init__(self):
        self.log: list[Request] = []
        self.before_block = lambda request, offset: None
        """Called before the host sends each 64 KiB, so that a test can hold a download."""
        self._repositories: dict[str, _Repository] = {}
        self._blobs: dict[str, bytes] = {}
        self._faults: list[_Fault] = []
        self._lock = threading.Lock()

    def __enter__(self):
        self._exits = ExitStack()
        self.url, self.host = self._listen(self._hub), self._listen(self._file_host)
        home = self._exits.enter_context(tempfile.TemporaryDirectory())
        self._exits.enter_context(mock.patch.dict(os.environ, HF_ENDPOINT=self.url, HF_HUB_OFFLINE="0", HF_HOME=home))
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "TRANSFORMERS_OFFLINE"):
            os.environ.pop(name, None)
        settings = {  # the client read the environment when it was imported
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_TOKEN_PATH": f"{home}/token",
            "HF_HUB_CACHE": f"{home}/hub",
        }
        self._exits.enter_context(mock.patch.multiple(constants, **settings))
        self._exits.callback(_forget_listings)
        return self

    def __exit__(self, *_):
        self._exits.close()

    def publish(self, name, files, configs=None, branch="main", gated_by=None):
        """Make {path: bytes} the data set's newest revision, and return its commit. `gated_by` is a token."""
        repository = self._repositories.setdefault(name, _Repository(gated_by))
        repository.branches[branch] = commit = _sha1(f"{name} {len(repository.revisions)}")
        repository.revisions[commit] = _Revision({".gitattributes": b"*", "README.md": b"# Data"} | files, configs)
        self._blobs |= {hashlib.sha256(data).hexdigest(): data for data in repository.revisions[commit].files.values()}
        _forget_listings()
        return commit

    def publish_nanocoder(self, repositories, texts, parts=3):
        """Both data sets of the bundled recipe, in their real layouts. Returns their commits by name."""
        stack, run = {}, uuid.UUID(int=0)
        fineweb = {f"{other}/000_00000.parquet": b"not read" for other in ("sample/10BT", "data/CC-MAIN-2024-10")}
        for part in range(parts):
            share = dict(list(repositories.items())[part::parts])
            stack[f"data/part-{part:05d}-{run}-c000.snappy.parquet"] = stack_file(share)
            fineweb[f"sample/100BT/000_{part:05d}.parquet"] = fineweb_file(texts[part::parts])
        return {
            STACK_NAME: self.publish(STACK_NAME, stack, [config("default", train="data/*")]),
            FINEWEB_NAME: self.publish(FINEWEB_NAME, fineweb, FINEWEB_CONFIGS),
        }

    def publish_python(self, repositories, exercises, solutions, unread, parts=3):
        """The sets that `nanocoder-python` adds, from pairs of a task and its code. `unread` is in all else of them."""
        files = [(name, path, text, False) for name, own in repositories.items() for path, text in own.items()]
        files += [(name, "vendor/six.py", f"{unread} {name}", True) for name in repositories]
        code = [
            {
                "uuid": _sha1(name + path),
                "repo_name": name,
                "relative_path": path,
                "content": text,
                "category": "TOOL",
                "algo_rel_score": 0.9,
                "quality_score": 5.5,
                "source_meta": {
                    "github_metadata": {"branch": "main", "is_fork": False, "stars": 0},
                    "file_meta": {"language": "python", "is_vendor": is_vendor, "license_type": "no_license"},
                    "commit_id": _sha1(name),
                },
            }
            for name, path, text, is_vendor in files
        ]
        written = [
            {"uuid": _sha1(task), "content": f"{task}\n\n{solution}", "task": task, "solution": solution}
            | {"content_format": "markdown", "full_content_format": "standard order"}
            | dict.fromkeys(("raw_content", "analysis", "test", "full_content"), unread)
            for task, solution in exercises
        ]
        for name, subset, language, rows in (
            ("openbmb/UltraData-Stack-v3-L2", "UltraData-Stack-v3-L2", "python", code),
            ("openbmb/UltraData-Code", "UltraData-Code-L3", "py", written),
        ):
            stored = {f"data/{subset}/cpp/{subset}-cpp-part-00001-of-00001.parquet": b"not read"}
            for part in range(parts):
                path = f"data/{subset}/{language}/{subset}-{language}-part-{part + 1:05d}-of-{parts:05d}.parquet"
                stored[path] = parquet_bytes(pa.Table.from_pylist(rows[part::parts]), row_group_size=50)
            self.publish(name, stored)
        graded = [
            {"id": _sha1(task), "input": task, "output": output, "domain": "generic"}
            | {"generation_algorithm": "self-instruct", "llm_judgement": "{}", "unit_tests": '["assert f()"]'}
            | {"tests_execution_status": f'["{status}"]', "average_test_score": score}
            for task, answer in solutions
            for output, status, score in ((answer, "pass", "1"), (unread, "fail", "0"))
        ]
        file = parquet_bytes(pa.Table.from_pylist(graded), row_group_size=1000)
        self.publish(
            "nvidia/OpenCodeInstruct",
            {"data/train-00000-of-00001.parquet": file},
            [config("default", train="data/train-*")],
        )

    def files(self, name, revision="main"):
        """A copy of a revision's files, from which to publish the next."""
        repository = self._repositories[name]
        return dict(repository.revisions[repository.branches.get(revision, revision)].files)

    def vanish(self, name, commit, status=404):
        """Drop a revision, as squashing the history does."""
        self._repositories[name].revisions[commit].gone = status

    def fail(self, kind, fault, times=1, every=1, seconds=0, path=""):
        """Answer each `every`-th request of a kind with a status, `times` times or, with None, without end.

        The host also takes `cut` (half of the body), `drop` (none of it) and `whole` (the range is ignored).
        Any kind takes `silent` (no answer until the client hangs up). A 429 says that the limit ends in `seconds`.
        Only requests whose address holds `path` count.
        """
        self._faults.append(_Fault(kind, fault, times, every, seconds, path))

    def heal(self):
        self._faults.clear()

    def count(self, kind, status=None):
        return sum(request.kind == kind and status in (None, request.status) for request in self.log)

    def _listen(self, answer):
        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def handle(self):
                with suppress(ConnectionError):  # a reader may leave early
                    super().handle()

            def do_GET(self):
                try:
                    answer(self)
                except _Refusal as refusal:
                    _reply(self, refusal.status, refusal.headers, {"error": self.responses[refusal.status][0]})

            do_HEAD = do_GET

            def log_request(self, status, size=None):
                self.entry.status = int(status)

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self._exits.callback(server.server_close)
        self._exits.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    def _admit(self, handler, kind):
        """Log the request, and raise its fault or return the one that concerns its body."""
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", handler.headers.get("Range", ""))
        token = handler.headers.get("Authorization", "").removeprefix("Bearer ") or None
        handler.entry = Request(kind, handler.path, asked and (int(asked[1]), int(asked[2]) + 1), token)
        with self._lock:
            self.log.append(handler.entry)
            found = next((fault for fault in self._faults if fault.strikes(handler.entry)), None)
        if found and found.fault == 429:
            bucket, quota = ("api", 500) if kind == "api" else ("resolvers", 3000)
            policy = f'"fixed window";"{bucket}";q={quota};w=300'
            raise _Refusal(429, headers={"RateLimit": f'"{bucket}";r=0;t={found.seconds}', "RateLimit-Policy": policy})
        if found and found.fault == 402:
            raise _Refusal(402, "EgressLimitReached", {"X-Error-Message": "You've downloaded 21 TB in 30 days."})
        if found and found.fault == "silent":
            handler.connection.settimeout(20)
            with suppress(TimeoutError):
                handler.rfile.read(1)
                raise ConnectionAbortedError
            raise _Refusal(400, headers={"X-Error-Message": "the client has no timeout"})
        if found and isinstance(found.fault, int):
            raise _Refusal(found.fault)
        return found and found.fault

    def _hub(self, handler):
        address = urlsplit(handler.path)
        self._admit(handler, "api" if address.path.startswith("/api/") else "resolve")
        typed = address.path if address.path.startswith(("/api/", "/datasets/")) else f"/models{address.path}"
        _, name, action, revision, path = re.fullmatch(
            r"(/api)?/[^/]*/?([^/]*/?[^/]*)/?([^/]*)/?([^/]*)/?(.*)",
            typed,
        ).groups()
        if not (repository := self._repositories.get(name)):
            raise _Refusal(404, "RepoNotFound") if handler.entry.token else _Refusal(401)
        if action in ("resolve", "auth-check") and repository.token not in (None, handler.entry.token):
            raise _Refusal(403 if handler.entry.token else 401, "GatedRepo")
        commit = repository.branches.get(unquote(revision) or "main", revision)
        if not (found := repository.revisions.get(commit)) or found.gone == 404:
            raise _Refusal(404, "RevisionNotFound")
        if found.gone:
            raise _Refusal(found.gone)
        if action == "resolve":
            self._resolve(handler, commit, found.files, unquote(path))
        elif action == "tree":
            self._tree(handler, found.files, unquote(path))
        else:
            card = {"license": "odc-by"} | ({"configs": found.configs} if found.configs else {})
            _reply(handler, 200, {}, {"id": name, "sha": commit, "gated": bool(repository.token), "cardData": card})

    def _resolve(self, handler, commit, files, path):
        if path not in files:
            raise _Refusal(404, "EntryNotFound")
        digest = self._digest(files[path])
        linked = {"X-Repo-Commit": commit, "X-Linked-Size": len(files[path]), "X-Linked-ETag": digest}
        _reply(handler, 302, {"Location": f"{self.host}/{digest}/{quote(path)}?Signature=secret", **linked}, {})

    def _digest(self, data):
        return next(digest for digest, blob in self._blobs.items() if blob is data or blob == data)

    def _tree(self, handler, files, folder):
        address = urlsplit(handler.path)
        query, prefix = parse_qs(address.query), folder and f"{folder}/"
        below = [path for path in files if path.startswith(prefix)]
        if not below:
            raise _Refusal(404, "EntryNotFound")
        folders = {path[:at] for path in below for at in range(len(prefix), len(path)) if path[at] == "/"}
        paths = [*sorted(folders), *sorted(below)]
        if query.get("recursive", [""])[0].lower() != "true":
            paths = [path for path in paths if "/" not in path.removeprefix(prefix)]
        start = int(query.get("cursor", [0])[0])
        link = f"{self.url}{address.path}?recursive={query['recursive'][0]}&cursor={start + PAGE_ENTRIES}"
        headers = {"Link": f'<{link}>; rel="next"'} if start + PAGE_ENTRIES < len(paths) else {}
        _reply(handler, 200, headers, [_entry(path, files.get(path)) for path in paths[start : start + PAGE_ENTRIES]])

    def _file_host(self, handler):
        fault = self._admit(handler, "host")
        data = memoryview(self._blobs[handler.path.split("/")[1]])
        ranged = handler.entry.range and fault != "whole"
        start, end = (handler.entry.range[0], min(handler.entry.range[1], len(data))) if ranged else (0, len(data))
        if ranged and start >= end:
            raise _Refusal(416)
        headers = {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"} if ranged else {}
        _begin(handler, 206 if ranged else 200, headers, end - start)
        stop = {"cut": (start + end) // 2, "drop": start}.get(fault, end)
        for offset in range(start, stop, 2**16):
            self.before_block(handler.entry, offset)
            handler.wfile.write(data[offset : min(stop, offset + 2**16)])
        handler.close_connection = stop < end


def _entry(path, data):
    """Large formats are kept in LFS, whose `oid` is the content's hash while the outer one is the pointer's."""
    if data is None:
        return {"type": "directory", "oid": _sha1(path), "size": 0, "path": path}
    entry = {"type": "file", "oid": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest(), "size": len(data)}
    if path.endswith((".parquet", ".gz", ".zst")):
        digest = hashlib.sha256(data).hexdigest()
        entry |= {"oid": _sha1(digest), "lfs": {"oid": digest, "size": len(data), "pointerSize": 134}}
    return entry | {"path": path}


def _begin(handler, status, headers, length):
    handler.send_response(status)
    for name, value in (headers | {"Content-Length": length}).items():
        handler.send_header(name, str(value))
    handler.end_headers()


def _reply(handler, status, headers, body):
    data = json.dumps(body).encode()
    _begin(handler, status, headers | {"Content-Type": "application/json"}, len(data))
    handler.wfile.write(b"" if handler.command == "HEAD" else data)


def _forget_listings():
    """A process lists a data set once, but a test stands for several commands."""
    if listing := sys.modules.get("tokenloom.tasks.data.hub"):
        listing.list_hub.cache_clear()
        listing.match_on_hub.cache_clear()
