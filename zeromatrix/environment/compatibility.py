"""Pins that are known not to go together. They install cleanly, and fail only at import or later."""

from pathlib import Path

from packaging.version import InvalidVersion, Version

from zeromatrix.tasks.stack import Stack

IPEX, ONECCL = "intel-extension-for-pytorch", "oneccl-bind-pt"
DEEPSPEED_WITHOUT_IPEX = Version("0.18.7")
# They give the process group a `device_id`, which fails on Gaudi.
DEEPSPEED_NOT_FOR_HPU = ("0.17.3", "0.17.4", "0.17.5")


def needs_pkg_resources(ipex: str) -> bool:
    """Before 2.8, IPEX imports pkg_resources without declaring it."""
    return Version(ipex).release < (2, 8)


def stated_versions(stack: Stack, root: Path) -> dict[str, Version | None]:
    """The version that the stack asks for of each package, or None where it allows several."""
    versions: dict[str, Version | None] = {}
    listed = [package.requirement for step in stack.install_steps for package in step if not package.constraint]
    for wanted in (*(stack.inherit or []), *listed):
        try:
            versions[wanted.package(root)] = Version(
                wanted.pin or wanted.specifier.removeprefix("==").removesuffix(".*")
            )
        except InvalidVersion:
            versions[wanted.package(root)] = None
    return versions


def conflicts(stack: Stack, root: Path) -> list[str]:
    versions = stated_versions(stack, root)
    torch, deepspeed = versions.get("torch"), versions.get("deepspeed")
    found = []
    for name, label in ((IPEX, "IPEX"), (ONECCL, "oneccl_bind_pt")):
        own = versions.get(name)
        other_label, other = ("torch", torch) if torch or name == IPEX else ("IPEX", versions.get(IPEX))
        if own and other and own.release[:2] != other.release[:2]:
            release = f"{own.major}.{own.minor}"
            found.append(f"{label} {own} needs {other_label} {release}, not {other}: pin both to one release")
        elif own and name == IPEX and "torch" not in versions and stack.inherit is None:
            found.append(f"IPEX {own} needs torch {own.major}.{own.minor} and doesn't declare it: pin torch")
    if IPEX in versions and deepspeed and deepspeed >= DEEPSPEED_WITHOUT_IPEX:
        found.append(
            f"DeepSpeed {deepspeed} has dropped IPEX: pin deepspeed<{DEEPSPEED_WITHOUT_IPEX}, or use torch alone"
        )
    native_xpu = stack.accelerator.name == "xpu" and IPEX not in versions and stack.inherit is None
    if native_xpu and deepspeed and deepspeed < DEEPSPEED_WITHOUT_IPEX:
        found.append(f"DeepSpeed {deepspeed} needs IPEX on xpu: add it, or pin deepspeed>={DEEPSPEED_WITHOUT_IPEX}")
    if stack.accelerator.name == "hpu" and deepspeed and deepspeed.public in DEEPSPEED_NOT_FOR_HPU:
        releases = ", ".join(DEEPSPEED_NOT_FOR_HPU)
        found.append(f"DeepSpeed {deepspeed} can't start a process group on hpu: pin another release than {releases}")
    return found
