"""Gives a CPU stack torch's CPU build. An installer takes the flavour that sorts last, such as +cu128 or +xpu."""

from collections.abc import Callable, Mapping, Sequence

from packaging.version import Version

from zeromatrix.matrix.packages import Package


def leave_the_choice(packages: Sequence[Package], is_first_step: bool) -> bool:
    """Whether they may bring torch without saying which file. Any may, as trl does, while nothing has yet."""
    open_names = {each.requirement.name for each in packages if not _is_exact(each)}
    if is_first_step and not any(each.requirement.name == "torch" for each in packages):
        return bool(open_names)
    return not open_names.isdisjoint(("torch", "deepspeed"))


def _is_exact(package: Package) -> bool:
    wanted = package.requirement
    return bool(wanted.location or package.hashes or package.locked or "+" in wanted.specifier)


def cpu_builds(pins: Mapping[str, str], resolve: Callable[[Mapping[str, str]], dict[str, str]]) -> dict[str, str]:
    """A resolution like `pins` with CPU builds; empty if it has them already, or if one is not on offer.

    All of torch's flavour must change together, as torchvision of one doesn't load beside torch of another.
    """
    flavour = Version(pins.get("torch", "0")).local
    if flavour in (None, "cpu"):
        return {}
    versions = {name: Version(version) for name, version in pins.items()}
    wanted = {name: f"{version.public}+cpu" for name, version in versions.items() if version.local == flavour}
    found = resolve({**pins, **wanted})
    return found if wanted.items() <= found.items() else {}
