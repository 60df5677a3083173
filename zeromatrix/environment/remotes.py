"""Resolves a git ref to a commit, and remembers it for runs without network."""

import json
import re
from typing import NamedTuple

from zeromatrix.base import process
from zeromatrix.base.errors import CouldNotTell, StackFault
from zeromatrix.base.files import cache_folder, digest, read_json, write_whole
from zeromatrix.base.git import git_variables
from zeromatrix.base.log import Log
from zeromatrix.base.secrets import without_credentials
from zeromatrix.environment import stalls


def git_error(output: str) -> str:
    return next((line for line in output.splitlines() if "fatal: " in line), process.last_line(output))


def git(address: str, arguments: list[str], log: Log, timeout: float = stalls.LONGEST_SECONDS) -> str:
    """Runs a git command that talks to `address`, and gives its output."""
    public = without_credentials(address)
    code, output = stalls.run(["git", *arguments], git_variables(), log, lambda: public, timeout=timeout)
    if code:
        raise CouldNotTell(f"{public} can't be reached: {git_error(output)}")
    return output


def _refs(address: str, patterns: list[str], log: Log) -> dict[str, str]:
    output = git(address, ["ls-remote", "--", address, *patterns], log, timeout=5 * stalls.limit())
    return {name: commit for commit, name in re.findall(r"^([0-9a-f]{40})\t(.+)$", output, re.MULTILINE)}


class ResolvedRef(NamedTuple):
    commit: str
    is_branch: bool = False


def resolve(address: str, ref: str, log: Log, reuse: bool) -> ResolvedRef:
    if re.fullmatch("[0-9a-f]{40}", ref):
        return ResolvedRef(ref)
    public = without_credentials(address)
    memo = cache_folder() / "refs" / f"{digest([public, ref])}.json"
    if reuse and (commit := read_json(memo).get("commit")):
        return ResolvedRef(str(commit), bool(read_json(memo).get("is_branch")))
    abbreviated = re.fullmatch("[0-9a-f]{7,39}", ref)
    if abbreviated and read_json(memo).get("commit") == ref:
        return ResolvedRef(ref)
    found = _refs(address, [ref, f"{ref}^{{}}"], log)
    if not found and not _refs(address, [], log):  # git takes a login page for an empty repository
        raise CouldNotTell(f"{public} lists no branch at all: it is empty, or answers with a login page")
    names = (f"refs/tags/{ref}^{{}}", f"refs/tags/{ref}", f"refs/heads/{ref}", ref)
    commit = next((found[name] for name in names if name in found), ref if abbreviated else None)
    if commit is None:
        raise StackFault(f"{public} has no branch or tag {ref!r}")
    resolved = ResolvedRef(commit, commit != ref and f"refs/tags/{ref}" not in found)
    write_whole(memo, json.dumps(resolved._asdict()))
    return resolved
