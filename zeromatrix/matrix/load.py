"""Loads matrix.yaml, or says in one message where it is wrong."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from zeromatrix.base.errors import UsageError, suggest
from zeromatrix.matrix import accelerate_config, ds_config, requirement_files, requirements, script
from zeromatrix.matrix.accelerate_config import AccelerateFile, Launcher
from zeromatrix.matrix.requirement_files import Listing
from zeromatrix.matrix.schema import UNION_TAGS, Entry, Group, Index, MatrixFile, Shared, Then, Workload
from zeromatrix.matrix.yaml_lines import Document, Location
from zeromatrix.protocol.stages import Stage

BUILTIN_WORKLOADS = ("mlp", "transformer")
DEFAULT_STAGES: list[Stage] = [2, 3]
MAX_CELLS = 10_000
M = TypeVar("M", bound=BaseModel)
EXPECTED = {
    "string_type": "text",
    "string_too_short": "some text",
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "float_parsing": "a number",
    "bool_parsing": "true or false",
}


@dataclass(frozen=True)
class Matrix:
    path: Path
    file: MatrixFile
    workloads: dict[str, Workload]
    ds_configs: dict[str, dict[str, Any]]
    # For each entry of an `install` that names a file, what the file lists.
    listings: dict[str, Listing]
    # For each workload whose `ds_config` is an accelerate file.
    launchers: dict[str, Launcher] = field(default_factory=dict)

    @classmethod
    def bare(cls, path: Path) -> "Matrix":
        """For a folder that has no such file."""
        return cls(path.absolute().parent.resolve() / path.name, MatrixFile(accelerators={}), {}, {}, {})

    @property
    def root(self) -> Path:
        return self.path.parent

    def index(self, name: str) -> Index:
        """`name` may also be an address, as lock files give them."""
        return self.file.indexes.get(name) or Index(url=name)


def load(path: Path) -> Matrix:
    if not path.exists():
        raise UsageError(f"{path}: no such file; `zeromatrix init` writes one, and --matrix names another")
    document = Document(path)
    file = _validated(MatrixFile, document)
    workloads = dict(file.workloads or {"mlp": Workload()})
    for name in BUILTIN_WORKLOADS:
        workloads.setdefault(name, Workload(default=False))
    root = path.absolute().parent.resolve()
    configs: dict[str, dict[str, Any]] = {}
    launchers: dict[str, Launcher] = {}
    for name, workload in workloads.items():
        _check_workload(document, root, name, workload)
        configs[name], launcher = _own_config(document, root, name, workload)
        launchers |= {name: launcher} if launcher else {}
    _check_references(document, file, workloads)
    return Matrix(root / path.name, file, workloads, configs, _listings(document, file, root), launchers)


def _listings(document: Document, file: MatrixFile, root: Path) -> dict[str, Listing]:
    listings = {}
    for here, entry in _entries(file):
        if isinstance(entry, str) and entry not in listings and (named := requirement_files.reference(entry)):
            try:
                listings[entry] = requirement_files.read(named, root)
            except UsageError as error:
                raise document.error(here, str(error)) from None
    return listings


def _validated(model: type[M], document: Document) -> M:
    try:
        return model.model_validate(document.data)
    except ValidationError as error:
        raise _explained(document, error.errors()[0]) from None


def _explained(document: Document, error: ErrorDetails) -> UsageError:
    location = tuple(part for part in error["loc"] if part not in UNION_TAGS)
    context, value = error.get("ctx", {}), error["input"]
    if error["type"] == "at_key":
        return document.error((*location, context["key"]), error["msg"])
    if error["type"] == "value_error":
        message = str(context["error"])
    elif error["type"] == "missing":
        message = "this key is required"
    elif error["type"] == "literal_error":
        spelt_out = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}.get(str(value), str(value))
        choices = re.findall(r"'(\w+)'", context["expected"])
        message = f"{value!r} is not valid{suggest(spelt_out, choices)}"
    elif error["type"] in EXPECTED:
        message = f"expected {EXPECTED[error['type']]}, found {'nothing' if value is None else repr(value)[:80]}"
    else:
        message = f"{repr(value)[:80]} is not valid: {error['msg'].lower()}"
    return document.error(location, message)


def _check_workload(document: Document, root: Path, name: str, workload: Workload) -> None:
    here = ("workloads", name)
    words = script.parse(workload.script) if workload.script else []
    if workload.module and words:
        raise document.error((*here, "script"), "a workload has either `module` or `script`, not both")
    if not (workload.module or words) and name not in BUILTIN_WORKLOADS:
        raise document.error(
            here, f"{name!r} has no `module` or `script` and is not built in{suggest(name, BUILTIN_WORKLOADS)}"
        )
    if "{ds_config}" in " ".join(words) and not workload.ds_config:
        raise document.error((*here, "script"), "it has {ds_config}, but the workload has no `ds_config`")
    main = script.missing_file(words, root) if words else None
    for key, file in (("module", workload.module), ("script", main), ("ds_config", workload.ds_config)):
        if file and not (root / file).is_file():
            beside = [
                str(Path(file).with_name(other.name)) for other in (root / file).parent.glob(f"*{Path(file).suffix}")
            ]
            raise document.error((*here, key), f"no file {file!r}{suggest(file, beside) if beside else ''}")


def read_config(path: Path, root: Path, for_script: bool) -> tuple[dict[str, Any], Launcher | None]:
    """A DeepSpeed config, or the one that an accelerate file stands for."""
    if path.suffix.lower() not in accelerate_config.SUFFIXES:
        return ds_config.read(path, for_script), None
    own = Document(path)
    return accelerate_config.resolved(own, _validated(AccelerateFile, own), root, for_script)


def _own_config(
    document: Document, root: Path, name: str, workload: Workload
) -> tuple[dict[str, Any], Launcher | None]:
    if workload.ds_config is None:
        return {}, None
    config, launcher = read_config(root / workload.ds_config, root, bool(workload.script))
    stated = ds_config.stated_dtype(config)
    if stated and workload.dtype and stated != workload.dtype:
        message = f"{workload.dtype!r} contradicts {workload.ds_config}, which sets {stated}"
        raise document.error(("workloads", name, "dtype"), message)
    return config, launcher


def _levels(file: MatrixFile) -> Iterator[tuple[Location, Shared, list[str]]]:
    """Each section that can hold shared keys, with the stacks under it."""
    yield (), file, [name for section in file.accelerators.values() for name in section.stacks]
    for accelerator, section in file.accelerators.items():
        yield ("accelerators", accelerator), section, list(section.stacks)
        for name, stack in section.stacks.items():
            yield ("accelerators", accelerator, "stacks", name), stack, [name]


def _entries(file: MatrixFile) -> Iterator[tuple[Location, str | Group]]:
    """The entries of every `install` in the file, each with its location."""

    def within(here: Location, entries: Sequence[Entry]) -> Iterator[tuple[Location, str | Group]]:
        for at, entry in enumerate(entries):
            if isinstance(entry, Then):
                yield from within((*here, at, "then"), entry.then)
            else:
                yield (*here, at), entry

    for name, workload in file.workloads.items():
        yield from within(("workloads", name, "install"), workload.install)
    for here, level, _ in _levels(file):
        yield from within((*here, "unit", "install"), level.unit.install if level.unit else [])
        yield from within((*here, "install"), getattr(level, "install", []))


def _check_references(document: Document, file: MatrixFile, workloads: dict[str, Workload]) -> None:
    for here, entry in _entries(file):
        if isinstance(entry, Group) and entry.index:
            if entry.index not in file.indexes:
                raise document.error((*here, "index"), f"no index {entry.index!r}{suggest(entry.index, file.indexes)}")
            _check_named(document, (*here, "packages"), entry.packages, "tied to an index")
    for here, level, stacks in _levels(file):
        for at, known in enumerate(level.known_failures or []):
            for key, value, valid in (("stack", known.stack, stacks), ("workload", known.workload, list(workloads))):
                if value and value not in valid:
                    raise document.error(
                        (*here, "known_failures", at, key), f"no {key} {value!r}{suggest(value, valid)}"
                    )
    cells = 0
    for accelerator, section in file.accelerators.items():
        for name, stack in section.stacks.items():
            here = ("accelerators", accelerator, "stacks", name)
            if not (stack.install or stack.environment) and stack.inherit is None:
                raise document.error(here, "a stack needs `install`, `environment` or `inherit`")
            _check_named(document, (*here, "inherit"), stack.inherit or [], "inherited")
            chosen = [level.stages for level in (stack, section, file) if level.stages is not None]
            cells += len(set(chosen[0] if chosen else DEFAULT_STAGES))
    if cells > MAX_CELLS:
        raise document.error(("accelerators",), f"{cells} cells, more than the limit of {MAX_CELLS}")


def _check_named(document: Document, here: Location, texts: Sequence[str], use: str) -> None:
    for at, text in enumerate(texts):
        if requirements.parse(text).location:
            raise document.error((*here, at), f"{text!r} is an address or a path, so it can't be {use}")
