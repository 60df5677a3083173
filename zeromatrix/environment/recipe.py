"""What an environment is made of, with branches resolved and checkouts hashed."""

from dataclasses import dataclass, replace
from pathlib import Path

from zeromatrix.base.errors import CouldNotTell
from zeromatrix.base.files import digest
from zeromatrix.base.log import Log
from zeromatrix.base.secrets import expand_address, without_credentials
from zeromatrix.environment import indexes, pythons, remotes
from zeromatrix.environment.pythons import Host, Python
from zeromatrix.environment.variables import host_variables
from zeromatrix.matrix.packages import Package, PipOptions, Steps, options_of
from zeromatrix.matrix.requirements import Requirement
from zeromatrix.model.records import Input
from zeromatrix.protocol.adaptations import GPU_PACKAGES
from zeromatrix.tasks.sources import Contents
from zeromatrix.tasks.task import Task

LAYOUT = 1


@dataclass(frozen=True)
class Site:
    """What a stack finds on this machine."""

    variables: dict[str, str]
    python: Python
    host: Host | None
    # The project's files that the set-up script read.
    sourced: list[Path]


@dataclass(frozen=True)
class InstallRecipe:
    label: str
    root: Path
    site: Site
    inherit: list[Requirement]
    install_steps: Steps
    indexes: dict[str, tuple[str, bool]]
    contents: dict[str, str]
    not_source: list[Path]
    # The commit that each git branch or tag stood for.
    commits: list[Input]
    options: PipOptions
    held: dict[str, str]
    for_cpu: bool
    # Its host is the user's own environment, and not an image.
    is_environment: bool = False
    # Its device is one that torch calls `cuda`.
    for_gpu: bool = False

    @property
    def key(self) -> str:
        host, python = self.site.host, self.site.python
        steps = [sorted(map(self._identity, step)) for step in self.install_steps]
        inherited = host and [host.sites, host.versions, [need.name for need in self.inherit]]
        more = filter(None, [self.options.with_addresses(without_credentials).lines(), self.held, self.for_cpu])
        names = {package.requirement.package(self.root) for step in self.install_steps for package in step}
        whole = ["with its GPU packages"] if self.for_gpu and not names.isdisjoint(GPU_PACKAGES) else []
        return digest([LAYOUT, str(python.path), python.version, steps, inherited, *more, *whole])

    def _identity(self, package: Package) -> str:
        index = without_credentials(self.indexes[package.index][0]) if package.index else ""
        return package.identity(self.contents.get(package.requirement.path, ""), index)


def find_site(task: Task, to_run: bool = True) -> Site:
    variables, sourced = host_variables(task.stack, task.matrix.root, to_run)
    if task.stack.inherit is None:
        return Site(variables, pythons.find(task.stack.settings.python), None, sourced)
    host = pythons.find_host(task.stack, task.matrix.root, variables)
    return Site(variables, host.python, host, sourced)


def make_recipe(task: Task, site: Site, contents: Contents, log: Log, reuse: bool) -> InstallRecipe:
    matrix = task.matrix
    commits: list[Input] = []
    steps = tuple(
        tuple(_resolved(task, package, commits, log, reuse) for package in step) for step in task.install_steps
    )
    packages = [package for step in steps for package in step]
    paths = {wanted.path: wanted.local(matrix.root) for package in packages if (wanted := package.requirement).path}
    for written, path in paths.items():
        if not path.exists():
            raise CouldNotTell(f"the requirement {written} does not exist, relative to {matrix.path.name}")
    return InstallRecipe(
        label=f"{task.stack.accelerator.name}/{task.stack.name}",
        root=matrix.root,
        site=site,
        inherit=task.stack.inherit or [],
        install_steps=steps,
        indexes={
            name: (indexes.address(matrix, name), matrix.index(name).flat)
            for package in packages
            if (name := package.index)
        },
        contents={written: contents.of_package(path) for written, path in paths.items()},
        not_source=contents.not_source,
        commits=commits,
        options=indexes.on_this_machine(options_of(steps), matrix.root),
        held=dict(task.stack.held),
        for_cpu=task.stack.accelerator.name == "cpu",
        is_environment=bool(task.stack.levels[0].environment),
        for_gpu=task.stack.accelerator.device_type == "cuda",
    )


def _resolved(task: Task, package: Package, commits: list[Input], log: Log, reuse: bool) -> Package:
    wanted = replace(package.requirement, url=expand_address(package.requirement.url))
    if wanted.git:
        address, ref = wanted.git
        commit, is_branch = remotes.resolve(indexes.complete(address, wanted.text), ref, log, reuse)
        if commit != ref:
            name = f"{wanted.package(task.matrix.root)}@{ref}"
            commits.append(Input(workload=task.name, kind="branch" if is_branch else "tag", name=name, digest=commit))
        wanted = replace(wanted, url=f"git+{address}@{commit}{''.join(wanted.url.partition('#')[1:])}")
    return replace(package, requirement=wanted)
