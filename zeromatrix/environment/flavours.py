"""Gives a CPU stack torch's CPU build. An installer takes the flavour that sorts last, such as +cu128 or +xpu."""

from collections.abc import Callable, Mapping

from packaging.version import Version

from zeromatrix.matrix.packages import Package


def leaves_the_choice(package: Package) -> bool:
    """Whether it brings torch without saying which file."""
    wanted = package.requirement
    is_exact = wanted.location or package.hashes or package.locked or "+" in wanted.specifier
    return wanted.name in ("torch", "deepspeed") and not is_exact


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
