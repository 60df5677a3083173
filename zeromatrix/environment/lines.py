"""Each requirement as uv is told it. A checkout is built from a copy."""

import shutil
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from zeromatrix.base.errors import CouldNotTell
from zeromatrix.base.git import git
from zeromatrix.environment import indexes
from zeromatrix.environment.recipe import InstallRecipe
from zeromatrix.matrix.packages import Package
from zeromatrix.tasks import sources


class Lines:
    def __init__(self, recipe: InstallRecipe, scratch: Path, named: Container[str]) -> None:
        """uv has settings for the packages in `named`, so it must be told their names."""
        self._recipe, self._scratch, self._named = recipe, scratch, named
        self._copies: dict[Path, Path] = {}

    def of(self, package: Package) -> str:
        wanted, root = package.requirement, self._recipe.root
        if not wanted.location:
            return wanted.text
        url = indexes.complete(wanted.url, wanted.text) if wanted.url else self._copied(wanted.local(root)).as_uri()
        if wanted.path and wanted.sha256:
            _check_sha256(wanted.local(root), wanted.sha256)
        # uv takes a path with a fragment only after a name, which for a bare one is a guess.
        rest = [part for part in wanted.fragment.split("&") if not part.startswith(("sha256=", "egg="))]
        wanted = replace(wanted, fragment="&".join(rest))
        needs_name = wanted.extras or wanted.fragment or wanted.package(root) in self._named
        return wanted.at(url, wanted.package(root) if needs_name else "")

    def _copied(self, checkout: Path) -> Path:
        """A build writes into its source tree, and uv would reuse a wheel of the same path."""
        if not checkout.is_dir():
            return checkout
        if checkout in self._copies:
            return self._copies[checkout]
        copy = self._copies[checkout] = self._scratch / f"checkout{len(self._copies)}" / checkout.name
        copy.mkdir(parents=True)
        for name in sources.checkout_files(checkout, self._recipe.not_source):
            source, target = checkout / name, copy / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_symlink() and not source.resolve().is_relative_to(checkout):
                target.symlink_to(source.resolve())
            else:
                shutil.copy(source, target, follow_symlinks=False)
        if (checkout / ".git").exists():  # for builds that take their version from git
            (copy / ".git").write_text(
                f"gitdir: {git(checkout, 'rev-parse', '--absolute-git-dir')}\n", encoding="utf-8"
            )
        return copy


def _check_sha256(file: Path, stated: str) -> None:
    if file.is_dir():
        raise CouldNotTell(f"{file} is a folder, so its sha256 can't be checked")
    if (found := sources.file_digest(file)) != stated.lower():
        raise CouldNotTell(f"Hash mismatch for {file.name}: its sha256 is {found}, not {stated}")
