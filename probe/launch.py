"""Entry point: `python launch.py JOB.json`."""

import importlib
import importlib.util
import sys
from pathlib import Path

# Not `probe`: that name is left free for the user's own modules.
PACKAGE = "zeromatrix_probe"


def main() -> None:
    folder = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
    spec = importlib.util.spec_from_file_location(PACKAGE, folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[PACKAGE])
    importlib.import_module(f"{PACKAGE}.main").main(sys.argv[1])


if __name__ == "__main__":
    main()
