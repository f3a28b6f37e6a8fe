"""Finds what a sample answers: the program that it stands for, or its final number. Reasoning never counts."""

import ast
import builtins
import re
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import groupby

from tokenloom.tasks.common.numbers import last_number
from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.sandbox.suite import Definition, Suite, free_names, parse_python

_TAG = r"(?:\w+:)?(?:think|thinking|reasoning|thought)"
_OPENS = rf"(?i:<{_TAG}>|\[THINK\]|<\|begin_of_thought\|>|<\|channel\|>analysis)"
_CLOSES = rf"(?i:</{_TAG}>|\[/THINK\]|<\|end_of_thought\|>|<\|channel\|>final<\|message\|>)"
# All between the last closing tag, since a template may have written the opening one, and one that stays open.
_ANSWER = re.compile(rf"""(?s)(?:.*(?<![`'"](?=<[^<>]*>[`'"])){_CLOSES})?(.*?)(?:(?<![`'"]){_OPENS}|\Z)""")
_ANSWER_TAG = re.compile(r"(?m)^[ \t]*(<(answer|code)>|\[PYTHON\])|</(answer|code)>[ \t\r]*$")
_LONG_STRING = r"""(?s:\"\"\".*?\"\"\"|'''.*?''')"""
_FENCED = re.compile(
    r"(?m)(?:^ *+)?(?<![`~])(?P<fence>`{3,}+|~{3,}+(?=\w))[ \t]*+(?P<language>[\w+#-]*+)[^`\n]*+\n"
    rf"(?P<code>(?:(?!^[ \t]*+(?P=fence)|(?P=fence)[ \t\r]*$)(?:{_LONG_STRING}|[\s\S]))*+)(?P<end>\s*(?P=fence))?"
)
_PYTHON = ("", "py", "py3", "python", "python3")
_SURE = 3
_LINE = re.compile(rf"(?:{_LONG_STRING}|.)*+\n?")
_LIKE_CODE = re.compile(
    r"""\s|[)\]}@"']|(async +)?(def|class) |[\w.]+\(|[\w.\[\]]+(, *[\w.]+)* *[-+*/|&]?="""
    r"|(from|for|while|if|elif|else|try|except|finally|with|match|assert)\b.*[:(\[{,\\]\s*(#.*)?$|(elif|else|except)\b"
)
"""A line that starts like this belongs to code, though it does not parse alone."""
_STATEMENT_START = re.compile(r"(?m)^(?![\s)\]}#]|(?:elif|else|except|finally)\b)")
_OF_DEMONSTRATIONS = {"input", "stdin", "argv", "unittest", "doctest", "pytest", "argparse"}
_UNREADABLE = (SyntaxError, ValueError, RecursionError)
"""These are raised for code that parses, but whose names or text cannot be worked out. It is then run as it is."""
_Declaration = Definition | ast.Import | ast.ImportFrom


def with_opened_reasoning(prompt: str, text: str) -> str:
    """Returns a sample after the opening tag, if its prompt ends in one, so that unfinished reasoning shows."""
    return opened[0] + text if (opened := re.search(rf"{_OPENS}\s*\Z", prompt)) else text


def final_number(text: str) -> Fraction | None:
    return last_number(_without_reasoning(text).rsplit("</answer>", 1)[0])


def _without_reasoning(text: str) -> str:
    """A tag counts wherever it stands, unless it is quoted, or within a block of valid code."""
    prose = _FENCED.sub(lambda block: " " * len(block[0]) if _fenced(block).tree else block[0], text)
    return text[slice(*next(_ANSWER.finditer(prose)).span(1))]


def program_of(problem: Problem, text: str, chat: bool) -> str:
    """Returns the program that a sample stands for. With `chat` it may be anything from a bare body to a reply."""
    if not problem.asks_for_code:
        return text
    if not (chat or text.startswith("```")):
        return _after_opening(problem, text)
    names = problem.tests.names if isinstance(problem.tests, Suite) else ()
    if not parse_python(program := _after_opening(problem, _Block(text).dedented(names).code)):
        program = _after_opening(problem, "\n" * bool(problem.opening) + final_code(text, names))
    with suppress(*_UNREADABLE):
        return _without_demonstration(program, {*names, "Solution"}) if names else program
    return program


def _after_opening(problem: Problem, code: str) -> str:
    opening, suite = problem.opening, problem.tests
    if not opening:
        return code
    if isinstance(suite, Suite) and _Block(code).defines(suite.names[:1]):
        # Of an opening that is prose or ends in a bare header, only the definitions can be kept.
        return _joined(opening.rstrip() if parse_python(opening) else suite.setup, code)
    # An opening may have lost its last newline, or may end within a line on purpose.
    lost_newline = opening.endswith(('"""', "'''", ":")) or (opening[-1].strip() and code.startswith(("    ", "\t")))
    return f"{opening}\n{code}" if lost_newline else opening + code


def _joined(before: str, code: str) -> str:
    """Puts other code before an answer's, whose `__future__` imports must stay first."""
    program = f"{before}\n{code}" if before else code
    if "__future__" in code and (tree := parse_python(program)):
        tree.body.sort(key=lambda node: getattr(node, "module", "") != "__future__")
        with suppress(*_UNREADABLE):
            return ast.unparse(tree)
    return program


@dataclass(frozen=True)
class _Block:
    code: str
    language: str = ""
    is_closed: bool = True

    @cached_property
    def tree(self) -> ast.Module | None:
        return parse_python(self.code)

    def dedented(self, names: Sequence[str]) -> "_Block":
        """Returns a whole answer without the indent that all its lines have. A function's body keeps it."""
        other = _Block(textwrap.dedent(self.code), self.language, self.is_closed)
        is_body = any(isinstance(node, ast.Return) for node in (other.tree.body if other.tree else ()))
        return other if not (self.tree or is_body) and other.tree and (not names or other.defines(names)) else self

    def trimmed(self, names: Sequence[str]) -> "_Block":
        """Returns a whole answer without a broken end, such as a pasted session or a demonstration that was cut off."""
        head = tail = ""
        for statement in _STATEMENT_START.split(self.code) if names and not self.tree else ():
            head, tail = (head + tail + statement, "") if parse_python(tail + statement) else (head, tail + statement)
        return _Block(head, self.language) if _Block(head).defines(names) and not _Block(tail).defines(names) else self

    def defines(self, names: Sequence[str]) -> bool:
        if self.tree:
            return any(isinstance(node, Definition) and node.name in names for node in self.tree.body)
        return bool(re.search(rf"(?m)^(async +)?(def|class) +({'|'.join(names)})\b", self.code))

    def rank(self, names: Sequence[str]) -> int:
        """Returns how surely it is the answer. What neither parses nor says that it is Python may be any text."""
        is_python = bool(self.tree or self.language)
        if not names:
            nodes = [each for each in ast.walk(self.tree) if not _is_stored(each)] if self.tree else ()
            words = {getattr(each, "id", "") or getattr(each, "attr", "") for each in nodes}
            words = words or set(re.findall(r"\w+", self.code))
            reads = bool(words & {"input", "stdin"} or re.search(r"(open|read)\(0", self.code))
            return 2 * reads + bool(words & {"print", "stdout", "write"}) if is_python and "(" in self.code else 0
        if self.defines([*names, "Solution"]):
            return _SURE if is_python else 2
        if self.tree:
            return 2 * any(isinstance(node, ast.Assign) and _bound_by(node) & {*names} for node in self.tree.body)
        return bool(parse_python(f"def body():\n{self.code}"))

    def is_finished(self, names: Sequence[str]) -> bool:
        """False if the token limit cut it off, or if it only repeats a signature."""
        if not self.tree:
            return self.is_closed and not parse_python(f"{self.code.rstrip()} ...")
        asked = [node for node in ast.walk(self.tree) if isinstance(node, ast.FunctionDef) and node.name in names]
        kinds = {type(each) for node in asked for statement in node.body for each in ast.walk(statement)}
        return not asked or not kinds <= {ast.Pass, ast.Expr, ast.Constant}


def _is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def final_code(reply: str, names: Sequence[str]) -> str:
    """Returns the last code that defines one of `names`, with what it needs from the reply's other blocks.

    Without `names` the answer is a script, and that is the last code that reads input and prints, or does either.
    """
    if (whole := _Block(reply).dedented(names)).tree:
        return whole.code
    text = _ANSWER_TAG.sub("", _without_reasoning(reply))
    fenced = [_fenced(each).dedented(names).trimmed(names) for each in _FENCED.finditer(text)]
    blocks = [each for each in fenced if each.language in _PYTHON] or fenced
    if not any(each.rank(names) == _SURE for each in blocks):
        blocks = [each.dedented(names).trimmed(names) for each in _unfenced(_FENCED.sub("\n```\n", text))] + blocks
    if not (best := max((each.rank(names) for each in blocks), default=0)):
        return next((each.code for each in [*fenced, *blocks] if each.language in _PYTHON), text)
    found = [place for place, each in enumerate(blocks) if each.rank(names) == best]
    final = blocks[place := next((each for each in reversed(found) if blocks[each].is_finished(names)), found[-1])]
    before, after = ([n for b in each if b.tree for n in b.tree.body] for each in (blocks[:place], blocks[place + 1 :]))
    if final.tree and (before or after):
        with suppress(*_UNREADABLE):
            own, earlier = set().union(*map(_bound_by, final.tree.body)), set(names).union(*map(_bound_by, before))
            # A later block may correct a helper. Whatever else it binds again is for a demonstration.
            others = before + [node for node in after if isinstance(node, Definition) or not _bound_by(node) & earlier]
            needed = _needed(others, {*names, *free_names(final.tree)}, (vars(builtins).keys() - names) | own)
            is_part = not names and (best < _SURE or all(isinstance(node, _Declaration) for node in final.tree.body))
            rest = "".join(f"\n{ast.unparse(node)}" for node in after if is_part)
            return _joined("\n".join(map(ast.unparse, needed)), final.code) + rest
    return final.code


def _fenced(block: re.Match[str]) -> _Block:
    indent = len(block[0]) - len(block[0].lstrip(" "))
    return _Block(re.sub(rf"(?m)^ {{{indent}}}", "", block["code"]), block["language"].lower(), bool(block["end"]))


def _unfenced(text: str) -> list[_Block]:
    """Returns the stretches of a text between its lines of prose."""
    stretches = groupby(_LINE.findall(text), _is_code)
    return [_Block(code) for is_code, lines in stretches if is_code and (code := "".join(lines)).strip()]


def _is_code(line: str) -> bool:
    return bool(_LIKE_CODE.match(line) or parse_python(line)) and not line.rstrip().isidentifier()


def _without_demonstration(program: str, names: set[str]) -> str:
    """Leaves out the statements that try the answer out or read input, unless the answer needs what they set."""
    if not (tree := parse_python(program)) or all(isinstance(node, Definition) for node in tree.body):
        return program
    replaces = re.compile(rf"({'|'.join(names)}) = \1\(").match  # as in `area = area(2)`
    uses = {node: _uses(node) for node in tree.body if not replaces(ast.unparse(node))}
    needed = names.union(*(uses[node] - vars(builtins).keys() for node in _needed([*uses], names)))
    needed -= {name for node in uses if isinstance(node, ast.Import) for name in _bound_by(node)}
    trying, kept = names | _OF_DEMONSTRATIONS, []
    while more := {node.name for node in uses if isinstance(node, Definition) and uses[node] & trying} - trying:
        trying |= more
    for node in uses:
        stays = isinstance(node, _Declaration) and not getattr(node, "name", "").lower().startswith("test")
        if stays or not uses[node] & trying or _changed_by(node) & needed:
            kept.append(node)
        else:
            trying |= _changed_by(node)
    spare = trying.union(*uses.values()) - names.union(*map(uses.__getitem__, kept))
    kept = [node for node in kept if not (isinstance(node, ast.Import | ast.ImportFrom) and _bound_by(node) <= spare)]
    return program if kept == tree.body else ast.unparse(ast.Module(kept, []))


def _needed(statements: Sequence[ast.stmt], names: Iterable[str], known: Iterable[str] = ()) -> list[ast.stmt]:
    """Returns in order the statements that bind the names, and those that these need in turn."""
    taken, seen, bound = set[ast.stmt](), set(known), {node: _bound_by(node) for node in statements}
    while names := set(names) - seen:
        seen |= names
        taken.update(found := [node for node in statements if bound[node] & names])
        names = [name for node in found for name in free_names(node)]
    return [node for node in statements if node in taken]


def _uses(statement: ast.stmt) -> set[str]:
    """Returns the global names that a statement reads, and the attributes of `sys`."""
    attributes = (node for node in ast.walk(statement) if isinstance(node, ast.Attribute))
    return {*free_names(statement), *(node.attr for node in attributes if getattr(node.value, "id", "") == "sys")}


def _bound_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {each.asname or each.name.partition(".")[0] for each in statement.names}
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and _is_stored(node)}
    return {statement.name} if isinstance(statement, Definition) else set()


def _changed_by(statement: ast.stmt) -> set[str]:
    """Returns the names that a statement binds at any depth, or changes as `table[0] = 1` and `table.append(1)` do."""
    found = set()
    for node in ast.walk(statement):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Expr(ast.Call(ast.Attribute(ast.Name(name)))):
                found.add(name)
            case ast.Name(name) | ast.Subscript(ast.Name(name)) | ast.Attribute(ast.Name(name)) if _is_stored(node):
                found.add(name)
    return found
