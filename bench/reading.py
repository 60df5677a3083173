"""Reading a data set of many small files inside a run, against the same outside one."""

import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.timing import Figure, against
from tests.support.sandbox import Place

FOLDERS, FILES_IN_EACH, FILE_BYTES = 200, 1000, 16 << 10
LISTING = "paths = [os.path.join(folder, name) for folder, _, names in os.walk('images') for name in names]\n"
# What is timed, and its target.
WORK = {
    "walking 200,000 files, with the size of each": (LISTING + "for path in paths: os.path.getsize(path)", 1.5),
    "walking and reading them in Python": (LISTING + "for path in paths:\n with open(path, 'rb') as f: f.read()", 1.5),
    "reading them in a native program": ("os.system('find images -type f -exec cat {} + > /dev/null')", 1.5),
}
TIMED = "import os, time\nstart = time.perf_counter()\n{}\nprint(time.perf_counter() - start)"


def files(folder: Path) -> Iterator[Figure]:
    """They are all in the page cache, where the sandbox's share is the largest."""
    place, content = Place(folder), os.urandom(FILE_BYTES)
    for number in range(FOLDERS * FILES_IN_EACH):
        file = place.project / "images" / str(number // FILES_IN_EACH) / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    for what, (work, target) in WORK.items():
        code, ours, theirs = TIMED.format(work), [], []
        for _ in range(3):
            theirs.append(float(subprocess.check_output([sys.executable, "-c", code], cwd=place.project)))
            ours.append(float(place.run(code)))
        yield against(f"{what}, against the same bare", statistics.median(ours), statistics.median(theirs), target)
