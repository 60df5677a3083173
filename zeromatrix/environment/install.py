"""Builds one environment from its recipe, step by step."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import tomli_w
from packaging.utils import canonicalize_name

from zeromatrix.base.errors import StackFault
from zeromatrix.base.files import digest
from zeromatrix.base.log import Log
from zeromatrix.environment import flavours, gpu_packages, host, priorities, pythons, torch_builds, uv
from zeromatrix.environment.compatibility import IPEX, needs_pkg_resources
from zeromatrix.environment.lines import Lines
from zeromatrix.environment.recipe import InstallRecipe
from zeromatrix.environment.ties import Ties
from zeromatrix.matrix import requirements
from zeromatrix.matrix.packages import Package

# DeepSpeed imports setuptools without declaring it. So does Inductor, in many releases of torch.
UNDECLARED = Package(requirements.parse("setuptools"))
TORCH = Package(requirements.parse("torch"))
WITH_PKG_RESOURCES = Package(requirements.parse("setuptools<81"))


def site_packages(folder: Path) -> Path:
    return next(folder.glob("lib/*/site-packages"), folder / "missing")


def undeclared(recipe: InstallRecipe, folder: Path, versions: Mapping[str, str]) -> Package | None:
    """The setuptools that these packages need and lack. One that the stack names is left as it is."""
    if recipe.is_environment:
        return None
    named = any(package.requirement.name == "setuptools" for step in recipe.install_steps for package in step)
    old_ipex = IPEX in versions and needs_pkg_resources(versions[IPEX])
    needed = WITH_PKG_RESOURCES if old_ipex and not named else UNDECLARED
    has_it = "setuptools" in versions and needed.requirement.allows(versions["setuptools"])
    has_inductor = (site_packages(folder) / "torch/_inductor").is_dir()
    return needed if (old_ipex or has_inductor or "deepspeed" in versions) and not has_it else None


class Builder:
    def __init__(self, recipe: InstallRecipe, folder: Path, scratch: Path, log: Log, refresh: bool) -> None:
        self._recipe, self._folder, self._scratch, self._log, self._refresh = recipe, folder, scratch, log, refresh
        self._python = folder / "bin" / "python"
        self._held: dict[str, str] = {}
        self._ranges: list[str] = []
        self._overrides: list[str] = []
        self._left_out: list[str] = []
        self._steps_done = 0
        self._torch_builds = torch_builds.TorchBuilds(scratch, recipe.for_cpu)
        self._lines = Lines(recipe, scratch, self._torch_builds.packages)
        # Filled in place of installing, while `is_outdated` asks.
        self._newest: dict[str, str] | None = None

    def build(self) -> dict[str, str]:
        """Gives every installed version."""
        recipe, variables = self._recipe, self._recipe.site.variables
        uv.run(
            ["venv", "--no-project", "--python", recipe.site.python.path, self._folder],
            variables,
            self._log,
            self._scratch,
        )
        self._held |= host.kept_versions(recipe)
        with host.shown_to_uv(recipe, site_packages(self._folder)):
            installed = self._install_steps()
            so_far = {name: each.version for name, each in (installed or {}).items()}
            if lacking := undeclared(recipe, self._folder, so_far):
                self._install([lacking])
                installed = None
        if installed is None or recipe.site.host:
            installed = pythons.installed(self._python, variables)
        versions = {name: found.version for name, found in installed.items()}
        self._check(versions)
        uv.drop_built_sources()
        return versions

    def is_outdated(self, versions: Mapping[str, str]) -> bool:
        """Whether building anew would give other versions than these, which the folder has. It installs nothing."""
        pinned = {each.requirement.name for step in self._recipe.install_steps for each in step if each.requirement.pin}
        if not (free := sorted(versions.keys() - pinned)):
            return False
        self._newest = {}
        self._install_steps(*(f"--refresh-package={name}" for name in free))
        if lacking := undeclared(self._recipe, self._folder, self._newest):
            self._newest.pop(lacking.requirement.name, None)
        return any(versions.get(canonicalize_name(name)) != version for name, version in self._newest.items())

    def _install_steps(self, *options: str) -> dict[str, pythons.Installed] | None:
        recipe, installed = self._recipe, None
        for limit in (package for step in recipe.install_steps for package in step if package.constraint):
            (self._overrides if limit.override else self._ranges).append(self._lines.of(limit))
        steps = [[package for package in step if not package.constraint] for step in recipe.install_steps] or [[]]
        if any(package.requirement.package(recipe.root) == "deepspeed" for step in steps for package in step):
            steps[-1].append(UNDECLARED)
        for step in filter(None, steps):
            self._install([package for package in step if not package.no_deps], *options)
            self._install([package for package in step if package.no_deps], "--no-deps", *options)
            installed = self._hold(step)
            self._steps_done += 1
        return installed

    def _install(self, packages: Sequence[Package], *options: str, without: Sequence[str] = ()) -> None:
        """A package that imports torch to build waits until the rest has brought torch."""
        builds, root = self._torch_builds, self._recipe.root
        while packages := [one for one in packages if one.requirement.package(root) not in self._left_out]:
            try:
                return self._install_once(packages, options, [*without, *self._left_out])
            except StackFault as fault:
                name = self._name_of(torch_builds.failed_build(fault)[0], packages)
                if name not in self._left_out and gpu_packages.may_be_left_out(self._recipe, name):
                    self._log.write(f"{name} is left out, as it can't be built for this device")
                    self._left_out.append(name)
                    continue
                builds.learn_from(fault, name)
            if not (builds.torch or self._find_torch()):
                rest = [each for each in packages if each.requirement.package(root) != name]
                self._install(rest, *options, without=[*without, name])
            if not (builds.torch or self._find_torch()):
                self._install([TORCH])
                self._find_torch()
        return None

    def _name_of(self, failed: str, packages: Sequence[Package]) -> str:
        """Of the package whose build has failed. Where uv doesn't say, each that it knows no name of gets its turn."""
        root, tried = self._recipe.root, self._torch_builds.packages
        unnamed = [each for each in packages if each.requirement.location and not each.requirement.name]
        guesses = (each.requirement.package(root) for each in unnamed if failed in self._lines.of(each))
        return torch_builds.name_of(failed) or next((name for name in guesses if name not in tried), "")

    def _find_torch(self) -> bool:
        """From then on it is held, as what is built against it loads beside no other."""
        site, found = self._recipe.site, pythons.installed(self._python, self._recipe.site.variables).get("torch")
        if found:
            self._held["torch"] = found.version
            sites = [str(site_packages(self._folder)), *(site.host.sites if site.host else ())]
            # Two builds may have one version, but not the same files.
            records = (record for each in sites for record in Path(each).glob("torch-*.dist-info/RECORD"))
            files = [sorted(re.findall(r"(?m)^torch/.*sha256.*", record.read_text("utf-8"))) for record in records]
            identity = [found.version, digest(files)]
            self._torch_builds.torch = torch_builds.Torch(found.version, sites, self._folder / "bin", identity)
        return bool(found)

    def _install_once(self, packages: Sequence[Package], options: Sequence[str], without: Sequence[str]) -> None:
        ties = Ties([package for package in packages if package.index], self._recipe.indexes)
        base, builds = self._recipe.site.variables, self._torch_builds
        variables = {**base, **ties.credentials(), **builds.variables(base)}
        # A held package is declared free of dependencies: a later step may need other versions of them.
        held = [{"name": name, "version": version} for name, version in self._held.items()]
        # A tied package's line only adds its hashes.
        lines = [
            " --hash=".join([self._lines.of(package), *package.hashes])
            for package in packages
            if package.hashes or not package.index
        ]
        constraints = [*self._ranges, *(f"{name}=={version}" for name, version in self._held.items())]
        files = {
            "pyproject.toml": tomli_w.dumps(ties.pyproject()),
            "requirements.txt": "\n".join(lines),
            "constraints.txt": "\n".join(constraints),
            "overrides.txt": "\n".join(self._overrides),
            "excludes.txt": "\n".join(without),
            "build-constraints.txt": builds.constraint(),
        }
        for name, text in files.items():
            (self._scratch / name).write_text(f"{text}\n", encoding="utf-8")
        wanted = [package.requirement for package in packages]
        doing = "installing" if self._newest is None else "resolving"
        self._log.write(f"{doing} {', '.join(each.text for each in wanted)}")
        inputs = [name for name in ("pyproject.toml", "requirements.txt") if files[name]]
        arguments = [f"--python={self._python}", "--constraints=constraints.txt", *options]
        arguments += [
            f"--{name}={name}.txt" for name in ("overrides", "excludes", "build-constraints") if files[f"{name}.txt"]
        ]
        arguments += ["--refresh"] if self._refresh else []
        names = [each.name for each in wanted if each.name] + list(self._held)
        # uv names a refusing index only if it stands in its settings too.
        settings = {"dependency-metadata": held, "index": ties.tables(), **builds.settings()}
        urls = [each.url for each in wanted if each.url]
        origins = uv.Sources(names, ties.index_of(), urls, self._recipe.options, settings)

        def run(command: str, *more: str) -> None:
            uv.run(["pip", command, *arguments, *more], variables, self._log, self._scratch, origins)

        def resolve(preferred: Mapping[str, str], *own: str) -> dict[str, str]:
            return self._resolved(preferred, lambda *more: run("compile", *inputs, *own, *more))

        def at_least(floors: Sequence[str]) -> dict[str, str]:
            (self._scratch / "floors.txt").write_text("\n".join(floors), encoding="utf-8")
            command = ["pip", "compile", *arguments, *inputs, "--constraints=floors.txt"]
            return self._resolved({}, lambda *more: uv.attempt([*command, *more], variables, self._scratch, origins))

        pins = resolve(self._recipe.held) if self._recipe.held else {}
        loose = [each for each in wanted if not (each.pin or each.location or each is UNDECLARED.requirement)]
        is_first = not (self._held or self._steps_done or self._recipe.site.host)  # else what is there comes first
        if loose and is_first and not (pins or "--no-deps" in options):
            pins = priorities.in_pips_order(loose, resolve({}), resolve({}, "--no-deps"), at_least)
        if self._recipe.for_cpu and "torch" not in self._held and flavours.leave_the_choice(packages, is_first):
            pins = flavours.cpu_builds(pins or resolve({}), resolve) or pins
        if self._newest is not None:
            self._newest |= pins or resolve({})
            return
        if pins:
            lines = [f"{name}=={version}\n" for name, version in pins.items()]
            (self._scratch / "resolved.txt").write_text("".join(lines), encoding="utf-8")
            arguments.append("--constraints=resolved.txt")
        run("install", *(f"--requirements={name}" for name in inputs))

    def _resolved(self, preferred: Mapping[str, str], compile_with: Callable[..., None]) -> dict[str, str]:
        """uv keeps the versions that it finds in its output file, wherever the rest allows."""
        site, resolved = self._recipe.site, self._scratch / "resolved.txt"
        present = [*self._held, *(site.host.versions if site.host else ())]
        (self._scratch / "present.txt").write_text("".join(f"{name}\n" for name in present), encoding="utf-8")
        lines = [f"{name}=={version}\n" for name, version in preferred.items() if host.is_version(version)]
        resolved.write_text("".join(lines), encoding="utf-8")
        compile_with("--quiet", "--excludes=present.txt", "--output-file=resolved.txt")
        return dict(re.findall(r"(?m)^([\w.-]+)==([^\s;]+)", resolved.read_text("utf-8")))

    def _hold(self, step: Sequence[Package]) -> dict[str, pythons.Installed]:
        """Keeps later steps from replacing what this one pinned; gives all that is installed now."""
        installed = pythons.installed(self._python, self._recipe.site.variables)
        pinned = {package.requirement.name for package in step if package.requirement.pin or package.index}
        for name, found in installed.items():
            if self._held.get(name, found.version) != found.version:
                raise StackFault(f"a later step replaced {name} {self._held[name]} with {found.version}")
            if name in pinned or found.direct:
                self._held[name] = found.version
        ranges = [package.requirement for package in step if package.requirement.specifier and not package.index]
        self._ranges += [f"{wanted.name}{wanted.specifier}" for wanted in ranges if not wanted.marker]
        return installed

    def _check(self, versions: dict[str, str]) -> None:
        wanted = [
            package.requirement for step in self._recipe.install_steps for package in step if not package.constraint
        ]
        overridden = {each.requirement.name for step in self._recipe.install_steps for each in step if each.override}
        for need in (*wanted, *self._recipe.inherit):
            found = versions.get(need.name)
            if (
                need.name
                and need.name not in {*overridden, *self._left_out}
                and not need.marker
                and not (found and need.allows(found))
            ):
                raise StackFault(f"the stack asks for {need.text}, but {found or 'none'} is installed")
