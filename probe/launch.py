"""Entry point: `python launch.py JOB.json`."""

import importlib
import importlib.util
import sys
from pathlib import Path

# The name `probe` is left free for the user's own modules.
PACKAGE = "zeromatrix_probe"
FOLDER = Path(__file__).resolve().parent
# Since 3.11, Python maps and unmaps memory whenever its stack crosses the edge of a 16 kB chunk, as Dynamo's does all
# the time. A first frame of 1 MB gets a chunk of 2 MB, which leaves room for all the others.
FIRST_FRAME_SLOTS = 2**17


def register(name: str, folder: Path) -> None:
    """Makes one package importable. Its parent folder on sys.path would bring the orchestrator's libraries along."""
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def register_packages() -> None:
    in_a_wheel = FOLDER.name == "_probe"
    register("zeromatrix", FOLDER.parent if in_a_wheel else FOLDER.with_name("zeromatrix"))
    register(PACKAGE, FOLDER)


def main() -> None:
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != FOLDER]
    register_packages()
    importlib.import_module(f"{PACKAGE}.main").main(sys.argv[1])


if __name__ == "__main__":
    main.__code__ = main.__code__.replace(co_stacksize=FIRST_FRAME_SLOTS)
    main()
