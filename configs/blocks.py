"""What the recipe's blocks share: their base class, the types of their values, and the `dataset` block.

Values are read as people type them: 30B, 3e10, 75%. The docstring under each key is the help that editors and Prefect's
form show. `settings.py` says how a default changes.
"""

import os
import re
from collections.abc import Callable, Mapping
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from tokenloom.redaction import without_credentials

MODEL_STAGES = ("pretrain", "sft", "rl", "vlm", "vlm_sft")
"""The stages that end in a model."""

LATEST = "{latest}"
"""In a stage's `from`, it stands for the date of the newest dated run that has finished."""

EDITION = 2
"""Numbers the rules that no key chooses, such as how held-out data is drawn. A stage keeps those that it began with."""

_MULTIPLES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9, "T": 10**12}
_NUMBER = r"(?:[1-9]\d{0,2}(?:[, _]\d{3})+|\d+)(?:\.\d+)?(?:E[+-]?\d{1,2})?"
_PERCENT = r"\s*(\d+(?:\.\d+)?|\.\d+)\s*%\s*"
_MODEL_STAGE = f"({'|'.join(MODEL_STAGES)})"
_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}"
_HUB_NAME = r"(?a)(?!.*(--|\.\.|\.git$))\b[\w.-]+\b/\b[\w.-]{1,96}\b"


class Block(BaseModel):
    model_config = ConfigDict(
        field_title_generator=lambda name, field: field.alias or name,  # or Prefect's form calls a block "Field"
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
        serialize_by_alias=True,
    )

    uses_seed: ClassVar[bool] = False
    """Whether this is the block of a stage whose result depends on the recipe's `seed`."""

    def filled(self, **values: Any) -> Self:
        """Returns a copy with these values. A key that the recipe left unset still counts as unset."""
        return self.model_construct(set(self.model_fields_set), **(vars(self) | values))


class Operational:
    """Marks a key that says where or how fast work runs. It may change between runs of one name."""


class Resolved:
    """Marks a field that is no recipe key. It is worked out when its stage starts, and read from the store after."""


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _whole(value: Any) -> Any:
    if not isinstance(value, str):
        return _number(value)
    if found := re.fullmatch(rf"({_NUMBER}) ?([KMBGT]?)", value.strip().upper()):
        return Decimal(re.sub("[, _]", "", found[1])) * _MULTIPLES[found[2]]
    raise ValueError("should be a whole number, such as 2048, 30_000, 30B or 3e10")


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _proportion(value: Any) -> Any:
    if isinstance(value, str) and (found := re.fullmatch(_PERCENT, value)):
        return Decimal(found[1]) / 100
    return _number(value)


def _text(value: Any) -> Any:
    return str(value) if type(value) in (int, date) or isinstance(value, os.PathLike) else value


def matching(pattern: str, wanted: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"should be {wanted}")
        return value

    return AfterValidator(check)


def _one_of(wanted: str) -> WrapValidator:
    """Gives a union one error message, where pydantic has a line for each member."""

    def validate(value: Any, check: Callable[[Any], Any]) -> Any:
        try:
            return check(str(value) if isinstance(value, date) else value)
        except ValidationError:
            raise ValueError(f"should be {wanted}") from None

    return WrapValidator(validate)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | os.PathLike) else value


_TYPED_NUMBER = {"type": "string", "pattern": r"^\s*[+-]?(\d[\d_]*\.?\d*|\.\d+)([eE][+-]?\d+)?\s*$"}
ALSO_READ: dict[object, list[dict[str, str]]] = {
    _number: [_TYPED_NUMBER],
    _whole: [{"type": "string", "pattern": rf"^\s*{_NUMBER.replace('E', '[eE]')} ?[KMBGTkmbgt]?\s*$"}],
    _proportion: [_TYPED_NUMBER, {"type": "string", "pattern": f"^{_PERCENT}$"}],
    _text: [{"type": "number"}],
    _listed: [{"type": "string"}, {"type": "number"}],
}
"""What each of the validators above accepts besides its own type, as JSON Schema."""

Count = Annotated[int, Field(gt=0, lt=2**62), BeforeValidator(_whole)]
_All = Annotated[Literal["all"], BeforeValidator(_lower_case)]
CountOrAll = Annotated[Count | _All, _one_of("a whole number above 0, such as 30_000, 30B or 3e10, or `all`")]
Whole = Annotated[int, Field(ge=0, lt=2**62), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Rate = Annotated[float, Field(ge=0, le=1), BeforeValidator(_proportion)]
Holdout = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_proportion)]
Proportion = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_proportion)]
Share = Annotated[Decimal, Field(ge=0, le=1), BeforeValidator(_proportion), AfterValidator(Decimal.normalize)]
Name = Annotated[
    str,
    BeforeValidator(_text),
    matching(_NAME, "up to 100 letters, digits, '.', '_' and '-', and start with a letter or digit"),
]
RunName = Annotated[
    str,
    BeforeValidator(_text),
    matching(
        r"(?:[A-Za-z0-9]|\{date\}|\{time\})(?:[A-Za-z0-9._-]|\{date\}|\{time\}){0,99}",
        "up to 100 letters, digits, '.', '_' and '-', and start with a letter or digit. It may hold {date} and {time}",
    ),
]
Location = Annotated[str, Field(min_length=1), BeforeValidator(_text), AfterValidator(without_credentials)]
Globs = Annotated[tuple[Location, ...], Field(min_length=1), BeforeValidator(_listed)]
Device = Annotated[str, matching(r"auto|cpu|cuda(:\d+)?", "auto, cpu, cuda or cuda:N")]
StageOfRun = Annotated[
    str,
    matching(
        rf"({_NAME}|({_NAME})?\{{latest\}}[A-Za-z0-9._-]*)/{_MODEL_STAGE}",
        "RUN/STAGE, such as my-coder/pretrain or nightly-{latest}/pretrain",
    ),
]
MODEL_NAME = rf"loaded|({_NAME}/)?{_MODEL_STAGE}"
_ModelName = Annotated[str, matching(MODEL_NAME, "a stage with a model, RUN/STAGE or loaded")]
ModelNames = Annotated[list[_ModelName], Field(min_length=1), BeforeValidator(_listed)]
Counts = Annotated[list[Count], Field(min_length=1), BeforeValidator(_listed)]
Address = Annotated[str, matching(r"((tcp|tls)://)?[^\s/@]+:\d{1,5}", "an address such as tcp://scheduler:8786")]
Labels = Annotated[list[Location], Field(min_length=1), BeforeValidator(_listed)]
Texts = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
_PackageName = Annotated[str, matching(r"[A-Za-z_]\w*", "a package's name as `import` takes it, such as numpy")]
PackageNames = Annotated[list[_PackageName], BeforeValidator(_listed)]
ClassName = Annotated[str, matching(r"(.+\.py|[\w.]+):\w+", "FILE.py:Class or package.module:Class")]
FunctionName = Annotated[str, matching(r"(.+\.py|[\w.]+):\w+", "FILE.py:function or package.module:function")]
_HubName = Annotated[str, matching(_HUB_NAME, "a data set's name as ORG/NAME, such as HuggingFaceFW/fineweb-edu")]
Edition = Annotated[SkipJsonSchema[int], Resolved, Field(exclude=True)]
_LITERAL, _COLUMN = r"(?:[^{}]|\{\{|\}\})*+", r"\{[^{}:!]+\}"
_Format = Annotated[str, matching(f"({_LITERAL}{_COLUMN})+{_LITERAL}", "text with columns in braces, such as {task}")]
_Value = bool | int | float | str
_Range = Annotated[dict[Literal["min", "max"], Number], Field(min_length=1)]
_Condition = Annotated[
    _Value | Annotated[list[_Value], Field(min_length=1)] | _Range,
    _one_of("one value, a list of values, or {min: NUMBER, max: NUMBER}"),
]
HeldOut = Annotated[
    Annotated[list[Location], Field(min_length=1)] | Literal["all", "by_file"],
    _one_of("a list of names such as [my-repo], `all` or `by_file`"),
]


class DatasetBlock(Block):
    edition: Edition = EDITION
    files: Annotated[Globs | None, Operational] = None
    """Read these JSON, Parquet, Arrow, CSV or TSV files: globs or folders, local or at any fsspec URL."""
    hub: _HubName | None = None
    """Read this data set of the Hugging Face Hub, given as ORG/NAME, in place of `files`."""
    folders: Annotated[Globs | None, Operational] = None
    """The mixture reads these local folders or git checkouts as repositories, or with `kind: text` as texts."""
    origin: Annotated[Literal["sample"] | None, Operational] = Field(None, alias="from")
    """`sample` takes that stage's result: for `sft` the answers that passed, and for `rl` the solved problems."""
    config: Location | None = None
    """Read this configuration (subset) of the Hub data set. The default is the data set's own."""
    path: Globs | None = None
    """Read these globs or folders within the Hub data set, in place of a `config`."""
    revision: Location | None = None
    """Read this branch, tag or commit of the Hub data set. The default is its newest commit."""
    split: Location | None = None
    """Read this split. The default is `train`, or for an evaluation `test`. `all` takes every one of `files`."""
    backend: Annotated[str | None, Operational] = None
    """Read the files as `jsonl`, `parquet`, `arrow`, `csv` or `tsv`, where their extension does not tell."""
    reader: Annotated[ClassName | None, Operational] = Field(None, alias="class")
    """Read the records with your own class, given as FILE.py:Class or package.module:Class."""
    columns: dict[str, Location | list[Location]] | None = None
    """Map fields that Tokenloom expects to your columns, as {prompt: question}. {unused: [a, b]} sets some aside."""
    where: dict[Location, _Condition] | None = None
    """Keep the records whose columns each have this value, one of a list, or a number within {min: X, max: Y}."""
    max_records: Count | None = None
    """Take only the first so many records, of those that `where` keeps."""
    text: _Format | None = None
    """The mixture makes a record's text of several columns with this format, as in "{task} {solution}"."""
    image_folder: Annotated[Location | None, Operational] = None
    """Images' relative paths start from this folder. The default is the data file's folder."""
    allow_images_from: Annotated[Globs | None, Operational] = None
    """Allow images from these folders and URLs, besides the data's folder, `image_folder` and public servers."""
    skip_bad_records: bool = False
    """Skip and count a malformed record, rather than stop with an error."""
    mix: Annotated[dict[Name, "DatasetBlock"], Field(min_length=1)] | None = None
    """Use these named data sets together, in place of `files` or `hub`."""
    weight: Proportion | None = None
    """A data set in a `mix` gives this share of each epoch's examples, relative to the others' weights."""

    @property
    def location(self) -> str:
        """Where a single set is, as a stage's binding records it."""
        return self.hub or ", ".join(self.files or self.folders or ()) or str(self.reader)

    @property
    def sets(self) -> Mapping[str, "DatasetBlock"]:
        """Each set of a `mix`, or else the only one, without a name."""
        return self.mix or {"": self}

    @property
    def is_sampled(self) -> bool:
        return any(each.origin for each in (self, *self.sets.values()))

    def require_single(self) -> Self:
        if self.mix or self.weight:
            raise ValueError(f"cannot have `{'mix' if self.mix else 'weight'}` here. Name each set on its own")
        return self

    @field_validator("columns")
    @classmethod
    def _one_column_each(cls, columns: dict[str, Any] | None) -> dict[str, Any] | None:
        if any(isinstance(each, list) and not name.startswith("unused") for name, each in (columns or {}).items()):
            raise ValueError("should give each field one column. Only `unused` takes a list")
        return columns

    @model_validator(mode="before")
    @classmethod
    def _no_list(cls, given: Any) -> Any:
        if isinstance(given, list | str):
            raise ValueError("should be a block: {files: GLOBS}, {hub: ORG/NAME} or {mix: {NAME: {files: GLOBS}}}")
        return given

    @model_validator(mode="after")
    def _sets_agree(self) -> Self:
        if not self.mix or self.origin:
            return self
        if others := list(self.model_dump(exclude={"mix"}, exclude_defaults=True)):
            raise ValueError(f"has `{others[0]}` beside `mix`. Give it to each set that needs it")
        if any(each.mix for each in self.mix.values()):
            raise ValueError("has a `mix` within a `mix`. List all sets in one")
        if len({each.weight is None for each in self.mix.values()}) > 1:
            raise ValueError("has sets with and without a `weight`. Give one to each, or to none")
        return self

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.origin:
            if others := list(self.model_dump(exclude={"origin", "weight"}, exclude_unset=True, exclude_defaults=True)):
                raise ValueError(f"cannot have `{others[0]}` with `from`. Give it to sample.dataset")
            return self
        if self.folders:
            allowed = {"folders", "skip_bad_records", "where", "max_records"}
            if others := list(self.model_dump(exclude=allowed, exclude_defaults=True)):
                raise ValueError(f"cannot have `{others[0]}` with `folders`. Remove one")
            if any("://" in pattern for pattern in self.folders):
                raise ValueError("has a URL in `folders`, which must be on this machine. Clone or copy them here")
            return self
        if (self.files and self.hub) or not (self.files or self.hub or self.mix or self.reader):
            raise ValueError("needs exactly one of `files` and `hub`")
        if not self.hub and (self.config or self.revision):
            raise ValueError("takes `config` and `revision` only with `hub`")
        if self.path and (self.config or not self.hub):
            raise ValueError("takes `path` only with `hub`, in place of `config`. Other files are named by `files`")
        if self.split and not (self.hub or self.files):
            raise ValueError("takes `split` only with `hub` or `files`")
        origin, wrong_backends = ("hub", ("jsonl", "parquet")) if self.hub else ("files", ("huggingface",))
        if self.backend in wrong_backends:
            raise ValueError(f"cannot have `backend: {self.backend}` with `{origin}`. Remove it")
        return self


class ProblemsBlock(DatasetBlock):
    mix: Annotated[dict[Name, "ProblemsBlock"], Field(min_length=1)] | None = None  # type: ignore[assignment]
    """Use these named data sets together, in place of `files` or `hub`."""
    cpu_seconds: Positive | None = None
    """A program gets this much CPU time for this set's tests. It overrides the sandbox's limit."""
    memory_mb: Annotated[Count, Field(ge=64)] | None = None
    """A program gets this much memory (address space) for this set's tests. It overrides the sandbox's limit."""
    float_tolerance: Weight = 0.0
    """A printed float may differ from the expected output by this absolute or relative error."""


class ProblemSetBlock(ProblemsBlock):
    task_ids: Annotated[list[Whole], Field(min_length=2, max_length=2)] | None = None
    """Take the problems from the first `task_id` to the second. Of MBPP's own file, [11, 510] is the test split."""

    @model_validator(mode="after")
    def _one_set(self) -> Self:
        return self.require_single()


SingleSet = Annotated[DatasetBlock, AfterValidator(DatasetBlock.require_single)]
KeptOut = Annotated[SkipJsonSchema[dict[str, ProblemSetBlock]], Resolved, Field(exclude=True)]
"""The evaluation's sets that a stage is decontaminated against: those that the recipe had when the stage started."""
