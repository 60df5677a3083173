"""Builds device.cpp against this Python's torch, unless an earlier test has."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")


def library():
    torch = Path(importlib.util.find_spec("torch").origin).parent
    digest = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]
    built = Path(os.environ["STAND_IN_CACHE"], f"{importlib.metadata.version('torch')}-{digest}.so")
    if built.exists():
        return built
    built.parent.mkdir(parents=True, exist_ok=True)
    with built.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            partial = built.with_suffix(".tmp")
            options = ["-std=c++20", "-shared", "-fPIC", "-fvisibility-inlines-hidden", f"-I{torch}/include"]
            subprocess.run(
                ["g++", *options, SOURCE, "-o", partial, f"-L{torch}/lib", "-lc10", "-ltorch_cpu"], check=True
            )
            partial.replace(built)
    return built


if __name__ == "__main__":
    library()
