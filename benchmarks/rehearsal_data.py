"""What the rehearsal's Hub serves: every data set of the rehearsed recipes, with its own id, paths and columns."""

import ast
import gzip
import json
import re
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import corpus
from benchmarks.services.hub import HubServer, config, parquet_bytes

Rows = list[dict]

AWS_KEY = "AKIA" + "QWERTYUIOPASDFGH"  # made up, and in two parts so that no scanner takes this file for a leak
CODE_BYTES = 30_000_000
MEMORIZED, REPEATS = 40, 20
"""A model this small solves only what it knows by heart. So SFT repeats a few of RL's problems, to give RL a reward."""
MARK = "plantedzqx"
"""A word of all that is planted, by which to find it among the trained tokens."""
_PLANT_EVERY = 9  # pages, since the mixture reads only part of a source. It may read only one repository.


@dataclass(frozen=True)
class Data:
    """`problems` are RL's, and they and `mbpp` are in MBPP's layout."""

    repositories: dict[str, dict[str, str]]
    pages: list[str]
    chats: list[list[dict[str, str]]]
    instructions: list[tuple[str, str]]
    problems: Rows
    humaneval: Rows
    mbpp: Rows
    humaneval_plus: Rows
    mbpp_plus: Rows


def published_data(folder: Path) -> Data:
    """Installed source code, and public sets that lie anywhere below `folder` under their published names."""

    def rows(name: str) -> Rows:
        if not (path := next(folder.rglob(name), None)):
            raise SystemExit(f"There is no {name} below {folder}. docs/benchmarks.md lists the files.")
        text = (gzip.decompress(path.read_bytes()) if name.endswith(".gz") else path.read_bytes()).decode()
        return json.loads(text) if name.endswith(".json") else list(map(json.loads, text.splitlines()))

    roles, mbpp = {"human": "user", "gpt": "assistant"}, rows("mbpp.jsonl")
    return Data(
        repositories=installed_code(CODE_BYTES),
        pages=[
            text
            for path in sorted(folder.rglob("fineweb*.parquet"))
            for text in pq.read_table(path)["text"].to_pylist()
        ],
        chats=[
            [{"role": roles[turn["from"]], "content": turn["value"]} for turn in each["conversations"]]
            for each in rows("dummy_conversation.json")[::5]
        ],
        instructions=[
            (f"{each['instruction']}\n{each['input']}".strip(), each["output"])
            for each in rows("code_alpaca_2k.json")[::10]
        ],
        problems=[each for each in mbpp if each["task_id"] > 490],  # twenty are test problems, for the run to leave out
        humaneval=rows("HumanEval.jsonl.gz"),
        mbpp=[each for each in mbpp if 11 <= each["task_id"] <= 510],
        humaneval_plus=rows("HumanEvalPlus*.jsonl.gz"),
        mbpp_plus=rows("MbppPlus*.jsonl.gz"),
    )


def generated_data() -> Data:
    """Python's standard library and documentation, and the quickstart's one-line problems."""

    def rows(name: str) -> Rows:
        with fsspec.open(f"quickstart://{name}", "rt") as file:
            return list(map(json.loads, file))

    problems = []
    for number, each in enumerate(rows("problems.jsonl")[:40], 11):
        header, expression = re.match(r"Write (\S+)", each["text"])[1], each["test_list"][0].partition("== 3")[2]
        code = f"def {header}:\n    return {header.partition('(')[2][:-1]}{expression}\n"
        problems.append(each | {"task_id": number, "code": code})
    problems[-1]["code"] += "raise ValueError\n"

    def as_humaneval(each: dict, imports: str) -> dict:
        header, body = each["code"].split("\n", 1)
        test = imports + "def check(candidate):\n" + "".join(f"    {line}\n" for line in each["test_list"])
        prompt = f'{header}\n    """{each["text"]}"""\n'
        return {
            "task_id": f"Own/{each['task_id']}",
            "prompt": prompt,
            "canonical_solution": body,
            "test": test,
            "entry_point": entry_point(each),
        }

    added = "import numpy as np\nassert np.isfinite({}(-5))"
    return Data(
        repositories=installed_code(1_500_000),
        pages=[each["text"] for each in rows("prose.jsonl")],
        chats=[each["messages"] for each in rows("chats.jsonl")[:20]],
        instructions=[],
        problems=problems,
        humaneval=[as_humaneval(each, "") for each in problems[:2]],
        mbpp=problems[2:4],
        humaneval_plus=[as_humaneval(each, "import numpy as np\n") for each in problems[:2]],
        mbpp_plus=[
            {
                "task_id": each["task_id"],
                "prompt": each["text"],
                "code": each["code"],
                "test_list": each["test_list"],
                "test": added.format(entry_point(each)),
            }
            for each in problems[2:4]
        ],
    )


def planted(data: Data) -> Data:
    """Adds a credential and a scored problem to every source of the mixture, of SFT and of RL."""
    secret, solved, asked = f"{MARK} key_id = '{AWS_KEY}'", data.humaneval_plus[0], data.mbpp_plus[0]
    texts = [secret, f"{MARK}\n{asked['prompt']}"]
    files = {"keys.py": secret, "answer.py": f"# {MARK}\n{solved['prompt']}{solved['canonical_solution']}"}
    return replace(
        data,
        repositories={name: own | files for name, own in data.repositories.items()},
        pages=[
            each
            for number, page in enumerate(data.pages)
            for each in ([page] if number % _PLANT_EVERY else [page, *texts])
        ],
        chats=[
            *data.chats,
            *([{"role": "user", "content": "Say it."}, {"role": "assistant", "content": text}] for text in texts),
        ],
        instructions=[*data.instructions, *((text, "Noted.") for text in texts)],
        problems=[
            *data.problems,
            *(data.problems[-2] | {"task_id": 10_000 + number, "text": text} for number, text in enumerate(texts)),
        ],
    )


def installed_code(size: int) -> dict[str, dict[str, str]]:
    found = {}
    for record in corpus.repositories([Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")], set()):
        if (own := corpus.size_of(record)) < size / 20:
            found[record["repo_path"]] = {file["file_path"]: file["content"] for file in record["files"]}
            if (size := size - own) < 200_000:
                break
    return found


def exercises_in(repositories: dict[str, dict[str, str]]) -> Iterator[tuple[str, str]]:
    """Yields each documented function with its docstring as the task, and what is planted as it is."""
    for text in (text for files in repositories.values() for text in files.values()):
        if MARK in text:
            yield "Solve it.", text
            continue
        with suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.FunctionDef) and (task := ast.get_docstring(node)):
                    yield task, ast.unparse(node)


def entry_point(problem: dict) -> str:
    return next((name for name in re.findall(r"def (\w+)", problem["code"]) if name in problem["test_list"][0]), "")


def publish(hub: HubServer, data: Data) -> None:
    def one(name: str, rows: Rows, split: str = "train", subset: str = "default") -> None:
        folder = "data" if subset == "default" else subset
        file = parquet_bytes(pa.Table.from_pylist(rows), row_group_size=1000)
        hub.publish(
            name, {f"{folder}/{split}-00000-of-00001.parquet": file}, [config(subset, **{split: f"{folder}/{split}-*"})]
        )

    hub.publish_nanocoder(data.repositories, data.pages)
    problems = [
        {
            "seq_id": each["task_id"],
            "instruction": f"{each['text']}\nYour code should pass this test:\n{each['test_list'][0]}",
            "output": f"```python\n{(code := each['code'].replace(chr(13), '').strip())}\n```",
            "code": code,
            "entry_point": entry_point(each),
            "testcase": each["test_list"],
        }
        for each in data.problems
    ]
    genuine = (each for each in problems if MARK not in each["instruction"])
    shortest = sorted(genuine, key=lambda each: len(each["instruction"] + each["code"]))[:MEMORIZED]
    solved = data.instructions + [(each["instruction"], each["output"]) for each in shortest] * REPEATS
    hub.publish_python(data.repositories, list(exercises_in(data.repositories)), solved, unread=MARK)
    one("HuggingFaceTB/smol-smoltalk", [{"messages": each, "source": "rehearsal"} for each in data.chats])
    one(
        "bigcode/self-oss-instruct-sc2-exec-filter-50k",
        [
            {"id": number, "prompt": "The prompt that made the answer.", "instruction": asked, "response": answer}
            for number, (asked, answer) in enumerate(solved)
        ],
    )
    one("OpenCoder-LLM/opc-sft-stage2", problems, subset="educational_instruct")
    one("openai/openai_humaneval", data.humaneval, "test")
    one("google-research-datasets/mbpp", data.mbpp, "test", "full")
    one("evalplus/humanevalplus", data.humaneval_plus, "test")
    one("evalplus/mbppplus", data.mbpp_plus, "test")
