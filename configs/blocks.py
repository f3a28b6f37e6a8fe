"""What the recipe's blocks share. A key that a later release adds must default to the behaviour before it."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, model_validator

from tokenloom.configs.values import (
    Globs,
)


class Operational:
    """Marks a key that says where or how fast work runs. It may change between runs of one name."""


class Block(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, serialize_by_alias=True)


class DatasetBlock(Block):
    files: Annotated[Globs | None, Operational] = None
    """Globs of JSON Lines or Parquet files, local or any fsspec URL."""
    hub: str | None = None
    """A data set on the Hugging Face Hub."""
    config: str | None = None
    """The Hub data set's configuration."""
    revision: str | None = None
    """A branch, tag or commit of the Hub data set. The default is its newest commit when the files are listed."""
    split: str | None = None
    """The Hub data set's split. The default is `train`."""
    backend: Annotated[str | None, Operational] = None
    """The reader to use, where the files' extension does not tell."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.files is None) == (self.hub is None):
            raise ValueError("needs exactly one of `files` and `hub`")
        if self.files and (self.config or self.revision or self.split):
            raise ValueError("takes `config`, `revision` and `split` only with `hub`")
        return self
