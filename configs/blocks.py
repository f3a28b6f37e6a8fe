"""What the recipe's blocks share. A key that a later release adds must default to the behaviour before it."""

import re
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from tokenloom.configs.values import Globs, Location

_HUB_NAME = r"\b[\w.-]+\b/\b[\w.-]{1,96}\b"


class Operational:
    """Marks a key that says where or how fast work runs. It may change between runs of one name."""


class Block(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, serialize_by_alias=True)


class DatasetBlock(Block):
    files: Annotated[Globs | None, Operational] = None
    """Globs of JSON Lines or Parquet files, local or any fsspec URL."""
    hub: str | None = None
    """A data set on the Hugging Face Hub, as ORG/NAME."""
    config: Location | None = None
    """The Hub data set's configuration."""
    revision: Location | None = None
    """A branch, tag or commit of the Hub data set. The default is its newest commit when the files are listed."""
    split: Location | None = None
    """The Hub data set's split. The default is `train`."""
    backend: Annotated[str | None, Operational] = None
    """The reader to use, where the files' extension does not tell."""

    @field_validator("hub")
    @classmethod
    def _hub_name(cls, name: str | None) -> str | None:
        if name is not None and (not re.fullmatch(_HUB_NAME, name, re.ASCII) or re.search(r"--|\.\.|\.git$", name)):
            raise ValueError("should be a data set's name in the form ORG/NAME, such as HuggingFaceFW/fineweb-edu")
        return name

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.files is None) == (self.hub is None):
            raise ValueError("needs exactly one of `files` and `hub`")
        if self.files and (self.config or self.revision or self.split):
            raise ValueError("takes `config`, `revision` and `split` only with `hub`")
        if self.backend in (("jsonl", "parquet") if self.hub else ("huggingface",)):
            raise ValueError(
                f"cannot have `backend: {self.backend}` with `{'hub' if self.hub else 'files'}`. Remove it"
            )
        return self
