"""Puts a host's packages behind an environment's own."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from packaging.version import InvalidVersion, Version

from zeromatrix.base.errors import StackFault
from zeromatrix.environment.recipe import InstallRecipe


def kept_versions(recipe: InstallRecipe) -> dict[str, str]:
    """What no install may replace. An image's torch is built for its devices, but one may bump an environment's."""
    host = recipe.site.host
    named = {each.requirement.package(recipe.root) for step in recipe.install_steps for each in step}
    kept = {need.name for need in recipe.inherit} | ({"torch"} - named if recipe.is_environment else {"torch"})
    return {name: version for name, version in host.versions.items() if name in kept} if host else {}


@contextmanager
def shown_to_uv(recipe: InstallRecipe, site: Path) -> Iterator[None]:
    """uv doesn't see a host's packages and would install its own torch, so it is shown empty stand-ins."""
    host, kept = recipe.site.host, kept_versions(recipe)
    if host is None:
        yield
        return
    tied = {package.requirement.name for step in recipe.install_steps for package in step if package.index}
    stand_ins = []
    for name, version in host.versions.items():
        if is_version(version) and (name in kept or name not in tied):
            info = site / f"{name.replace('-', '_')}-{Version(version)}.dist-info"
            info.mkdir()
            (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
            (info / "STAND_IN").touch()
            (info / "RECORD").write_text(
                "".join(f"{info.name}/{file},,\n" for file in ("METADATA", "STAND_IN", "RECORD"))
            )
            stand_ins.append((name, info))
    yield
    for name, info in stand_ins:
        if (info / "STAND_IN").exists():
            shutil.rmtree(info)
        elif name in kept:
            raise StackFault(f"{name} comes from the host, and the stack's requirements would replace it")
    # A .pth file reaches the host's packages also where the host is a virtual environment itself.
    lines = [f"import site; site.addsitedir({each!a})\n" for each in host.sites]
    (site / "zeromatrix-host.pth").write_text("".join(lines))


def is_version(text: str) -> bool:
    try:
        Version(text)
    except (InvalidVersion, TypeError):
        return False
    return True
