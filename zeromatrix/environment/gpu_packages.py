"""Packages of GPU kernels. An environment for another device does without one that can't be built for it."""

from collections.abc import Mapping

from zeromatrix.base.secrets import without_credentials
from zeromatrix.environment.recipe import InstallRecipe
from zeromatrix.protocol.adaptations import GPU_PACKAGES


def may_be_left_out(recipe: InstallRecipe, name: str) -> bool:
    return name in GPU_PACKAGES and not recipe.for_gpu


def left_out(recipe: InstallRecipe, versions: Mapping[str, str]) -> dict[str, str]:
    """Each one that the recipe names and the environment lacks, with its requirement."""
    wanted = [package.requirement for step in recipe.install_steps for package in step if not package.constraint]
    names = {requirement.package(recipe.root): requirement for requirement in wanted}
    return {
        name: without_credentials(requirement.text)
        for name, requirement in names.items()
        if may_be_left_out(recipe, name) and name not in versions and not requirement.marker
    }
