"""The environment report that each run stores."""

import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zeromatrix.base.text import printable
from zeromatrix.model.accelerators import Accelerator, tool_output


def machine_report(accelerator: Accelerator, variables: Mapping[str, str]) -> dict[str, Any]:
    driver = Path(accelerator.driver)
    return {
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "glibc": platform.libc_ver()[1],
        "driver": driver.read_text(errors="replace").strip() if driver.is_file() else "",
        "tools": {
            " ".join(command): printable(tool_output(command, variables)) or "not available"
            for command in accelerator.tools
        },
    }
