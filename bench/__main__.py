"""`nox -s bench -- [PART...]` prints the table of docs/performance.md."""

import sys
import tempfile
from pathlib import Path

from bench import adaptations, audit, cells, features, reading, scale, scripts

PARTS = {
    "recipe": cells.recipe,
    "workloads": cells.workloads,
    "script": scripts.row,
    "upgrade": scripts.upgrade,
    "parity": scripts.parity,
    "large": adaptations.large_model,
    "bf16": adaptations.without_bf16,
    "trial": scripts.trial,
    "report": scale.report,
    "audit": audit.audit,
    "list": scale.listing,
    "merge": scale.merge,
    "disk": cells.disk,
    "features": features.suite,
    "files": reading.files,
}

if unknown := set(sys.argv[1:]) - PARTS.keys():
    raise SystemExit(f"no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
print("| what | measured | target | met |\n|---|---|---|---|")
for part in sys.argv[1:] or PARTS:
    with tempfile.TemporaryDirectory(prefix="zeromatrix-bench-") as folder:
        for figure in PARTS[part](Path(folder)):
            print(
                f"| {figure.what} | {figure.measured} | {figure.target} | {'yes' if figure.met else 'no'} |", flush=True
            )
