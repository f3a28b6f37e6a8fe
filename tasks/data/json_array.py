"""Cuts a JSON array, or a run of indented objects, into records without holding it. LLaVA's array has a gigabyte."""

import json
import re
from collections.abc import Iterator
from typing import IO

_BLOCK_CHARS = 2**20
_LONGEST_LITERAL = 16
_SPACE = re.compile(r"[ \t\r\n]*")
_decode = json.JSONDecoder(parse_int=str).raw_decode


class BadArray(ValueError):
    """The message starts with the line."""


def members(text: IO[str], limit: int) -> Iterator[tuple[int, str]]:
    """Each member's first line and its text. One of over `limit` characters is refused."""
    window = _Window(text, limit)
    if window.peek() == "{":
        while window.peek():
            yield window.line, window.value()
            if window.peek() == ",":
                window.take(",", "a comma")
        return
    window.take("[", "the array's opening bracket")
    while window.peek() != "]":
        yield window.line, window.value()
        if window.peek() != "]":
            window.take(",", "a comma or the array's closing bracket")
    window.take("]", "the array's closing bracket")
    if window.peek():
        raise BadArray(f"line {window.line}: text follows the array. Write one array, or one object on each line.")


class _Window:
    def __init__(self, text: IO[str], limit: int) -> None:
        self._text, self._limit, self._held, self._at = text, limit, "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is no space, or nothing at the end."""
        while True:
            self._advance(_SPACE.match(self._held, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._held) or not self._read():
                return self._held[self._at : self._at + 1]

    def take(self, character: str, wanted: str) -> None:
        if (found := self.peek()) != character:
            raise self._invalid(f"expected {wanted}, but {f'found {found!r}' if found else 'the file ends'}", self._at)
        self._at += 1

    def value(self) -> str:
        while True:
            try:
                start, end = self._at, _decode(self._held, self._at)[1]
                if end + _LONGEST_LITERAL <= len(self._held) or not self._read():  # a number may go on
                    self._advance(end)
                    return self._held[start:end]
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_LITERAL > len(self._held)
                if not (is_cut and self._read()):
                    raise self._invalid(error.msg.removesuffix(" at").removesuffix(" starting"), error.pos) from None
            except RecursionError:
                raise self._invalid("it is nested too deeply", self._at) from None

    def _read(self) -> bool:
        if (left := len(self._held) - self._at) > self._limit:
            raise BadArray(f"line {self.line}: this record is over the limit of {self._limit:,} bytes. Split it.")
        if more := self._text.read(max(_BLOCK_CHARS, left)):
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self.line, self._at = self.line + self._held.count("\n", self._at, to), to

    def _invalid(self, cause: str, at: int) -> BadArray:
        line, near = self.line + self._held.count("\n", self._at, at), self._held[at : at + 30].partition("\n")[0]
        where = f" at {near!r}" if near else ""
        return BadArray(f"line {line}: this is not valid JSON: {cause[0].lower()}{cause[1:]}{where}. Correct it there.")
