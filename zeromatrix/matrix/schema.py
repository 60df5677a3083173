"""The keys of matrix.yaml. Every value arrives as text, and pydantic gives it its type."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    GetJsonSchemaHandler,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    Tag,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import PydanticCustomError

from zeromatrix.axes.table import AXES, checked_axis
from zeromatrix.base.errors import suggest
from zeromatrix.matrix import requirement_files, requirements, script
from zeromatrix.model.accelerators import ACCELERATORS
from zeromatrix.model.differences import checked_allowance
from zeromatrix.model.features import axes, checked_features, checked_value
from zeromatrix.protocol import stages
from zeromatrix.protocol.addresses import checked_entry
from zeromatrix.protocol.checks import CHECK_NAMES

NAME = r"[a-z][a-z0-9._-]*"
# They stand in pydantic's error locations, but not in the file.
UNION_TAGS = ("<requirement>", "<group>", "<step>", "<number>", "<off>", "[key]")
TOLERANCES = {"bf16": 0.05, "fp16": 0.05, "fp32": 0.005}
MOST_RANKS = 256
T = TypeVar("T")


class _OneOrMany:
    def __get_pydantic_json_schema__(self, core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core)
        return {"anyOf": [schema, schema["items"]]}


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _name(value: str) -> str:
    if not re.fullmatch(NAME, value) or len(value) > 64:
        nearest = re.sub(r"[^a-z0-9._-]+", "-", value.lower())[:64]
        hint = f"; did you mean {nearest!r}?" if re.fullmatch(NAME, nearest) else ""
        raise ValueError(f"the name {value!r} must match {NAME} and have at most 64 characters{hint}")
    return value


def _accelerator(value: str) -> str:
    if value.lower() not in ACCELERATORS:
        raise ValueError(f"unknown accelerator {value!r}{suggest(value, ACCELERATORS)}")
    return value.lower()


def _check(value: str) -> str:
    if value.lower() not in CHECK_NAMES:
        raise ValueError(f"unknown check {value!r}{suggest(value, CHECK_NAMES)}")
    return value.lower()


def _stage(value: Any) -> stages.Stage:
    whole = re.fullmatch(r"\+?(\d+)(\.0+)?", str(value).strip())
    return stages.parsed(int(whole[1]) if whole else value)


def _requirement(value: str) -> str:
    return requirements.parse(value).text


def _requirement_or_file(value: str) -> str:
    if requirement_files.reference(value):
        return value
    return _requirement(re.sub(r"^(-e|--editable)[\s=]+", "", value.strip()))


def _off(value: Any) -> Any:
    return "off" if _lower(value) in ("off", "false", "no") else value


def _axes(value: Any) -> Any:
    switch = {"true": list(AXES), "yes": list(AXES), "on": list(AXES), "false": [], "no": [], "off": []}
    return switch.get(str(value).lower(), _listed(value))


def _ratio(value: float | str) -> float | str:
    if not isinstance(value, str) and value < 1:
        raise ValueError(f"{value:g} would fail a stack against itself; it is a ratio, so write 1.1 for a tenth more")
    return value


def _script(value: str) -> str:
    script.parse(value)
    return value


def _restart(value: str) -> str:
    script.restart_words(value)
    return value


def _variable(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", value):
        raise ValueError(f"{value!r} is not the name of an environment variable")
    return value


def python_specifier(value: str) -> SpecifierSet:
    if re.fullmatch(r"\d+(\.\d+){0,2}", value):
        return SpecifierSet(f"=={value}.*")
    try:
        return SpecifierSet(value)
    except InvalidSpecifier as error:
        raise ValueError(f"{value!r} is neither a version such as 3.11 nor a specifier such as >=3.10") from error


def _python(value: str) -> str:
    python_specifier(value)
    return value


def _version(value: int) -> int:
    if value != 1:
        raise ValueError(f"version {value} is not known to this zeromatrix, which reads version 1")
    return value


Many = Annotated[list[T], _OneOrMany(), BeforeValidator(_listed)]
Text = Annotated[str, StringConstraints(min_length=1)]
Name = Annotated[str, AfterValidator(_name), WithJsonSchema({"type": "string", "pattern": f"^{NAME}$"})]
AcceleratorName = Annotated[str, AfterValidator(_accelerator), WithJsonSchema({"enum": list(ACCELERATORS)})]
CheckName = Annotated[str, AfterValidator(_check), WithJsonSchema({"enum": list(CHECK_NAMES)})]
AxisName = Annotated[str, BeforeValidator(lambda value: checked_axis(str(value))), WithJsonSchema({"enum": list(AXES)})]
Axes = Annotated[
    list[AxisName],
    BeforeValidator(_axes),
    WithJsonSchema(
        {"anyOf": [{"type": "boolean"}, {"enum": list(AXES)}, {"type": "array", "items": {"enum": list(AXES)}}]}
    ),
]
Stage = Annotated[stages.Stage, BeforeValidator(_stage), WithJsonSchema({"enum": list(stages.STAGES)})]
RequirementText = Annotated[str, AfterValidator(_requirement)]
Python = Annotated[str, AfterValidator(_python), WithJsonSchema({"type": ["string", "number"]})]
Scalar = Annotated[str, WithJsonSchema({"type": ["string", "number", "boolean"]})]
Env = dict[Annotated[str, AfterValidator(_variable)], Scalar | None]
Dtype = Annotated[Literal["bf16", "fp16", "fp32"], BeforeValidator(_lower)]
FeatureText = Annotated[str, AfterValidator(checked_features)]
Count = Annotated[int, Field(gt=0, le=MOST_RANKS)]
Limit = Annotated[PositiveFloat, Field(allow_inf_nan=False)]
Gate = Annotated[
    Annotated[Limit, Tag("<number>")] | Annotated[Literal["off"], Tag("<off>")],
    Discriminator(lambda value: "<off>" if value == "off" else "<number>"),
    BeforeValidator(_off),
    WithJsonSchema({"anyOf": [{"type": "number", "exclusiveMinimum": 0}, {"enum": ["off", False]}]}),
]


def _at_key(key: str, text: str) -> PydanticCustomError:
    return PydanticCustomError("at_key", "{text}", {"key": key, "text": text})


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, json_schema_extra={"patternProperties": {"^x-": {}}}
    )

    @classmethod
    def shorthand(cls, value: Any) -> Any:
        """Turns a value that is not a mapping into one, where the section has a short form."""
        return value

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            data = {} if data is None else cls.shorthand(data)
        if not isinstance(data, dict):
            return data
        tidy = {}
        for key, value in data.items():
            name = key.lower()
            if name.startswith("x-"):  # a place for anchors
                continue
            if name not in cls.model_fields:
                given = f" (set to {value!r})" if isinstance(value, str) else ""
                text = f"unknown key {key!r}{given}{suggest(key, cls.model_fields)}"
                raise _at_key(key, text)
            if value is not None:
                tidy[name] = value
        return tidy


class Index(Section):
    url: Text = Field(description="Its address; ${VAR} is expanded.")
    flat: bool = Field(False, description="A find-links page or folder rather than an index.")

    @classmethod
    def shorthand(cls, value: Any) -> Any:
        return {"url": value}

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"anyOf": [{"type": "string"}, handler(core)]}


class Group(Section):
    packages: Many[RequirementText]
    index: Text | None = Field(None, description="These packages come from that index and from no other.")
    no_deps: bool = Field(False, description="Install them without their dependencies.")


def _entry_kind(value: Any) -> str:
    if not isinstance(value, dict):
        return "<requirement>"
    return "<step>" if "then" in map(str.lower, value) else "<group>"


class Then(Section):
    then: "Many[Entry]" = Field(description="A later step, which never replaces what an earlier one pinned.")


Entry = Annotated[
    Annotated[str, AfterValidator(_requirement_or_file), Tag("<requirement>")]
    | Annotated[Group, Tag("<group>")]
    | Annotated[Then, Tag("<step>")],
    Discriminator(_entry_kind),
]


class KnownFailure(Section):
    reason: Text = Field(description="Why it fails, such as a link to the issue.")
    error: Text | None = Field(
        None, description="Text that the error must contain; optional beside `check`, `axis` or `cause`."
    )
    check: CheckName | None = Field(None, description="The check that fails.")
    axis: AxisName | None = Field(None, description="The axis of parity that fails.")
    cause: Many[FeatureText] | None = Field(None, description="Causes of the features suite, as features.csv has them.")
    stack: Text | None = None
    stage: Many[Stage] | None = None
    workload: Text | None = None
    test: Text | None = Field(None, description="A test id; * matches any text.")
    op: Text | None = Field(None, description="An op, or a file of the hipify step; * matches any text.")

    @model_validator(mode="after")
    def _is_narrow(self) -> "KnownFailure":
        if not (self.error or self.check or self.axis or self.cause):
            raise _at_key("error", "this key is required, unless `check`, `axis` or `cause` names what fails")
        if self.axis and (self.check or self.test or self.op or self.cause):
            raise _at_key("axis", "it goes only with `stack`, `stage`, `workload` and `error`")
        if self.cause and (self.check or self.test or self.op or self.workload or self.stage):
            raise _at_key("cause", "it goes only with `stack` and `error`; a cause names its own stage")
        return self

    @property
    def is_for_rows(self) -> bool:
        return not (self.test or self.op or self.cause or self.axis)

    def expects(self, error: str) -> bool:
        return (self.error or "") in error


class Unit(Section):
    paths: Many[Text] = Field([], description="Files, folders or patterns under tests/unit.")
    keywords: Many[Text] = Field([], description="pytest -k expressions, joined by `or`.")
    source: Text | None = Field(None, description="A checkout or git URL; by default DeepSpeed's own.")
    ref: Scalar | None = Field(None, description="By default the tag of the installed version.")
    install: Many[Entry] = Field(["pytest>=7.2,<8.4"], description="Added to the stack for the tests.")
    env: Env = {}
    ranks: PositiveInt | None = Field(None, description="Devices that the tests get; by default the stack's ranks.")
    timeout: Limit = Field(600, description="Seconds for each test.")


class Ops(Section):
    only: Many[Text] | None = Field(None, description="By default every compatible op.")
    timeout: Limit = Field(1800, description="Seconds for each op.")

    @classmethod
    def shorthand(cls, value: Any) -> Any:
        return {} if _lower(value) == "all" else {"only": value}

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"anyOf": [{"type": ["string", "array"], "items": {"type": "string"}}, handler(core)]}


def _chosen_values(only: dict[str, list[str]]) -> dict[str, list[str]]:
    if only.get("stage") == []:
        raise ValueError("`stage` is empty, so no case is left")
    for axis in only.keys() - axes():
        checked_value(axis, "")
    return {axis: [checked_value(axis, value) for value in values] for axis, values in only.items()}


class Features(Section):
    enabled: bool = Field(True, description="`features: false` stands for this.")
    ranks: Count | None = Field(None, description="By default the stack's ranks.")
    nodes: Count | None = Field(None, description="By default the stack's nodes.")
    backend: Annotated[Text, BeforeValidator(_lower)] | None = Field(None, description="For the compiled cases.")
    only: Annotated[dict[str, Many[Scalar]], AfterValidator(_chosen_values)] = Field(
        {}, description="For each feature named, the values to try beside its simplest."
    )
    builds: bool = Field(True, description="Whether to try the optimizers that need a C++ build.")
    cases: Many[FeatureText] = Field([], description="Try just these cases, and don't shrink them.")
    timeout: Limit = Field(120, description="Seconds for each case that neither builds nor compiles.")

    @classmethod
    def shorthand(cls, value: Any) -> Any:
        return {"enabled": value}

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"anyOf": [{"type": "boolean"}, handler(core)]}


class Runner(Section):
    runs_on: Many[Text] | None = Field(None, description="Runner labels.")
    image: Text | None = Field(None, description="Container image; by default the stack's `image`.")
    options: Text | None = Field(None, description="Container options.")
    setup: Many[Text] | None = Field(None, description="Shell commands that run first, such as apt-get.")
    paths: Many[Text] | None = Field(None, description="A pull request runs these jobs only if it touches one.")
    swap: Many[RequirementText] | None = Field(None, description="Requirements that replace the stack's in CI.")
    suites: Many[Annotated[Literal["features", "ops", "parity", "unit"], BeforeValidator(_lower)]] | None = Field(
        None, description="The suites that run beside the cells; by default all that are configured."
    )
    timeout_minutes: PositiveInt | None = None


class Workflow(Runner):
    install: Text | None = Field(None, description="The pip requirement that installs zeromatrix.")
    accelerators: Many[AcceleratorName] | None = Field(None, description="By default all of them.")
    upgrade: bool = Field(True, description="Run `upgrade` when a pull request changes a stack's requirements file.")
    schedule: Text = Field("0 0 * * *", description="The nightly's cron line, in UTC.")


class Slurm(Section):
    partition: Text | None = None
    gres: Text | None = Field(None, description="By default gpu:RANKS on xpu, cuda and rocm.")
    time: Scalar | None = Field(None, description="The time limit, as sbatch spells it.")
    options: Many[Text] | None = Field(None, description="Further arguments of sbatch.")


class Gates(Section):
    """What makes a comparison no-go. A key that is left out has the command's default."""

    breaks: Annotated[
        Literal["all", "user", "off"],
        BeforeValidator(lambda value: _lower(_off(value))),
        WithJsonSchema({"enum": ["all", "user", "off", False]}),
    ] = Field("all", description="Whose graph breaks decide.")
    allow: Many[Annotated[str, AfterValidator(checked_allowance)]] = Field(
        [], description="Differences that are intended, each as KIND or KIND:NAME."
    )
    trajectory: Gate = Field(0.1, description="How far a steady factor, or what follows an allowed difference, may go.")
    memory: Annotated[Gate, AfterValidator(_ratio)] = Field("off", description="The highest ratio of tensor memory.")
    time: Annotated[Gate, AfterValidator(_ratio)] = Field("off", description="The highest ratio of step time.")
    warnings: Annotated[Literal["show", "fail"], BeforeValidator(_lower)] = Field(
        "show", description="With fail, a warning is no-go."
    )

    def allowing(self, allowed: Sequence[str]) -> "Gates":
        return self.model_copy(update={"allow": [*self.allow, *allowed]})


class RunSettings(Section):
    """Keys that can stand at every level, down to a workload."""

    ranks: Count | None = Field(None, description="Processes on each node, with a device each.")
    nodes: Count | None = Field(None, description="More than one needs --slurm, or an allocation of your own.")
    backend: Annotated[Text, BeforeValidator(_lower)] | None = Field(
        None, description="torch.compile's backend, or none."
    )
    dtype: Dtype | None = None
    steps: PositiveInt | None = None
    timeout: Limit | None = Field(None, description="Seconds for the training; each later check gets as long again.")
    numerics: bool | None = Field(None, description="Whether to check the weight update against plain torch.")
    tolerance: Limit | None = Field(None, description="The largest weight_error that passes.")
    checks: dict[CheckName, bool] = Field({}, description="false turns a check off.")
    gates: Gates | None = None
    adapt: bool | None = Field(None, description="false runs a script as it is, without any adaptation.")
    small: bool | None = Field(
        None, description="Whether a script gets a small copy of its model; by default if needed."
    )
    parity: Axes | None = Field(None, description="true, or a list of axes. It gives the session of parity.")
    env: Env = Field({}, description="null unsets.")

    @model_validator(mode="after")
    def _numerics_is_a_check(self) -> "RunSettings":
        """Copies `numerics` into `checks`, so that the nearest level wins, whichever way it is spelt."""
        if self.numerics is not None:
            object.__setattr__(self, "checks", {"numerics": self.numerics, **self.checks})
            self.model_fields_set.add("checks")
        return self


class Shared(RunSettings):
    """Keys that can stand at the top, on an accelerator and on a stack."""

    stages: Many[Stage] | None = Field(None, description="ZeRO stages, ddp and fsdp2; each gives a session.")
    extra_stages: Many[Stage] | None = Field(None, description="Further stages, whose sessions run only when named.")
    python: Python | None = Field(None, description="A version or a specifier.")
    setup_script: Text | None = Field(None, description="A shell script to source first, such as oneAPI's.")
    open_files: PositiveInt | None = Field(None, description="Raises the open-file limit.")
    image: Text | None = Field(None, description="The container image that has what the stack needs.")
    known_failures: Many[KnownFailure] | None = None
    unit: Unit | None = None
    ops: Ops | None = None
    features: Features | None = None
    slurm: Slurm | None = None


class Workload(RunSettings):
    module: Text | None = Field(None, description="Defines model() and batch(); relative to this file.")
    script: Annotated[str, AfterValidator(_script)] | None = Field(
        None,
        description="The command that starts the training; places such as {ds_config} and {output} are filled in.",
    )
    restart: Annotated[str, AfterValidator(_restart)] | None = Field(
        None, description="Arguments, added to `script`, with which it resumes from {output}."
    )
    stages: Many[Stage] | None = Field(None, description="Only these of a stack's stages.")
    ds_config: Text | None = Field(None, description="A DeepSpeed config; the cell sets its stage.")
    files: Many[Text] = Field([], description="Further files that the result depends on; patterns are allowed.")
    writes: Many[Annotated[Text, AfterValidator(checked_entry)]] = Field(
        [], description="What a run may really change: paths, relative to this file, and addresses."
    )
    install: Many[Entry] = Field([], description="Added to each stack for this workload.")
    default: bool = Field(True, description="If false, it runs only with --workload.")

    @model_validator(mode="after")
    def _restarts_a_script(self) -> "Workload":
        if self.restart and not self.script:
            raise _at_key("restart", "it goes only with `script`")
        return self

    @property
    def kind(self) -> str:
        return "script" if self.script else "module"


class StackSection(Shared):
    install: Many[Entry] = []
    inherit: Many[RequirementText] | None = Field(None, description="Use the host's packages; it must have these.")
    environment: Text | None = Field(None, description="A virtual or conda environment, or a Python; used as it is.")
    default: bool = Field(False, description="Whether a bare `nox` runs it.")
    ci: Runner | None = None


class AcceleratorSection(Shared):
    stacks: dict[Name, StackSection] = {}
    ci: Runner | None = None


class MatrixFile(Shared):
    model_config = ConfigDict(title="zeromatrix matrix.yaml")

    version: Annotated[int, AfterValidator(_version), WithJsonSchema({"const": 1})] = 1
    indexes: dict[Name, Index] = {}
    workloads: dict[Name, Workload] = {}
    accelerators: dict[AcceleratorName, AcceleratorSection]
    ci: Workflow | None = None
