"""Native programs whose command line shows that they only read from the network."""

from __future__ import annotations

import contextlib
import getopt
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Callable, NamedTuple

from .own_processes import proc_fields

# The threads of hf_xet, with which huggingface_hub downloads. frameworks/downloads.py stops its uploads.
XET_THREAD = "hf-xet"
READING_SCHEMES = ("http", "https", "ftp", "ftps")
READING_METHODS = ("GET", "HEAD")
URL = re.compile(r"https?://", re.IGNORECASE)
METHOD_OPTIONS = ("-X", "--request", "--method")


class Downloader(NamedTuple):
    """The options that leave it a plain download, as getopt takes them. Any other option may send something."""

    short: str
    long: str


CURL = Downloader(
    short="#46fgIijJkLlNnOqRsSvZA:b:C:c:D:e:E:H:m:o:r:u:w:x:X:y:Y:z:",
    long="""anyauth aws-sigv4= basic cacert= capath= cert= compressed connect-timeout= continue-at= cookie= cookie-jar=
    create-dirs digest disable dump-header= fail fail-early fail-with-body globoff head header= http1.1 http2 include
    insecure ipv4 ipv6 keepalive-time= key= limit-rate= location location-trusted max-filesize= max-redirs= max-time=
    netrc netrc-file= netrc-optional no-buffer no-progress-meter noproxy= oauth2-bearer= output= output-dir= parallel
    progress-bar proto= proxy= proxy-user= range= referer= remote-header-name remote-name remote-name-all remote-time
    request= resolve= retry= retry-all-errors retry-connrefused retry-delay= retry-max-time= show-error silent
    speed-limit= speed-time= time-cond= tlsv1.2 tlsv1.3 user= user-agent= verbose write-out=""",
)
WGET = Downloader(
    short="46cdmNqrSvxA:a:i:l:n:O:o:P:R:T:t:U:w:",
    long="""accept= append-output= ca-certificate= content-disposition continue cut-dirs= directory-prefix= header=
    http-password= http-user= input-file= keep-session-cookies level= limit-rate= load-cookies= method= mirror
    no-check-certificate no-clobber no-directories no-host-directories no-parent no-proxy no-verbose output-document=
    output-file= password= progress= quiet read-timeout= recursive reject= retry-connrefused save-cookies=
    server-response show-progress spider timeout= timestamping tries= user= user-agent= verbose wait= waitretry=""",
)
GIT_READS = ("clone", "fetch", "pull", "ls-remote", "submodule")
SLURM_READERS = ("squeue", "sinfo", "sacct", "sstat")


def _downloads(downloader: Downloader, arguments: Sequence[str]) -> bool:
    try:
        options, urls = getopt.gnu_getopt(list(arguments), downloader.short, downloader.long.split())
    except getopt.GetoptError:
        return False
    methods = [value for option, value in options if option in METHOD_OPTIONS]
    schemes = [url.partition("://")[0].lower() for url in urls if "://" in url]
    return set(methods) <= set(READING_METHODS) and set(schemes) <= set(READING_SCHEMES)


def _copies_from_a_bucket(arguments: Sequence[str]) -> bool:
    """For `aws s3` and `s5cmd`."""
    words = [word for word in arguments if word != "s3" and not word.startswith("-")]
    verb = next((word for word in words if word in ("cp", "sync", "ls", "cat", "mv", "rm", "rb", "mb")), "")
    if verb in ("cp", "sync"):
        source, *rest = [*words[words.index(verb) + 1 :], ""]
        return source.startswith("s3://") and not any(word.startswith("s3://") for word in rest)
    return verb in ("ls", "cat")


def _git_reads(arguments: Sequence[str]) -> bool:
    options_and_values = [word for before, word in zip(["", *arguments], arguments) if before not in ("-c", "-C")]
    words = [word for word in options_and_values if not word.startswith("-") and word != "lfs"]
    return bool(words) and words[0] in GIT_READS


def fetches_for_git(ssh_arguments: Sequence[str]) -> bool:
    return "".join(ssh_arguments[-1:]).startswith("git-upload-pack '")


ONLY_READS: dict[str, Callable[[Sequence[str]], bool]] = {
    "curl": lambda arguments: _downloads(CURL, arguments),
    "wget": lambda arguments: _downloads(WGET, arguments),
    "aws": _copies_from_a_bucket,
    "s5cmd": _copies_from_a_bucket,
    "git": _git_reads,
    "ssh": fetches_for_git,
    "scontrol": lambda arguments: "show" in arguments[:2],
    **dict.fromkeys(SLURM_READERS, lambda arguments: True),
}


def only_reads(command: Sequence[str]) -> bool:
    program, *arguments = command
    return program in ONLY_READS and ONLY_READS[program](arguments)


def command_of(thread: int) -> list[str]:
    """The name of its program, and the arguments."""
    program = os.path.basename(os.readlink(f"/proc/{thread}/exe"))
    return [program, *os.fsdecode(Path(f"/proc/{thread}/cmdline").read_bytes()).split("\0")[1:-1]]


def urls_of(thread: int) -> list[str]:
    """Those that curl or wget was started with."""
    program, *arguments = command_of(thread)
    return [word for word in arguments if URL.match(word)] if program in ("curl", "wget") else []


def is_xet(thread: int) -> bool:
    return Path(f"/proc/{thread}/task/{thread}/comm").read_bytes().startswith(XET_THREAD.encode())


def is_a_reader(thread: int) -> bool:
    command = command_of(thread)
    with contextlib.suppress(OSError, KeyError):
        # git leaves the network to helpers, which it starts through further gits.
        while command[0].startswith("git-") or (command[0] == "git" and "".join(command[1:2]).startswith("remote-")):
            thread = int(proc_fields(thread, "status")["PPid"])
            command = command_of(thread)
    return only_reads(command) or is_xet(thread)
