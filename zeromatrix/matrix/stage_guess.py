"""The stage or engine that a command seems to ask for. Only a run can be sure."""

import re
from collections.abc import Sequence
from pathlib import Path

from zeromatrix.matrix.named_files import LARGEST_RECIPE, RECIPES, named_files, without_comments
from zeromatrix.protocol.stages import DDP, FSDP2, USUAL_STAGE, Stage

STAGE = re.compile(
    r"""("stage"\s*:\s*|zero[_-]?(?:stage[\s:=_]*)?|deepspeed_stage_)([0-3])(?![\d.]\d)""", re.IGNORECASE
)
USES_DEEPSPEED = re.compile(
    r"^(import|from) deepspeed|DeepSpeed(Plugin|Strategy)\(|deepspeed\s*=\s*[\"'{]", re.MULTILINE
)
ACCELERATE_TYPE = re.compile(r"""^\s*"?distributed_type"?\s*:\s*["']?(\w+)""", re.MULTILINE)
# A recipe may list the key of every engine, and leave all but one empty or off.
UNSET_KEY = re.compile(
    r"^( *)\w+: *(\{\}|\[\]|null|~|false|''|\"\"|(?!\s*\n\1[ -] *\S)) *$", re.MULTILINE | re.IGNORECASE
)


def guessed_stage(words: Sequence[str], folder: Path) -> Stage:
    """From a command's configs, recipes and scripts, or from a preset such as `zero3`."""
    small = [file for file in named_files(words, folder) if file.stat().st_size <= LARGEST_RECIPE]
    texts: dict[Path, str] = {}
    for file in sorted(small, key=lambda file: file.suffix.lower() != ".json"):
        text = without_comments(file)
        # accelerate reads only the section of that type, whichever others its file still has.
        stated = ACCELERATE_TYPE.search(text) if file.suffix != ".py" else None
        if stated and stated[1].upper() == "FSDP":
            return FSDP2
        if not stated or stated[1].upper() == "DEEPSPEED":
            texts[file] = text
    for text in (*texts.values(), " ".join(words)):
        if found := STAGE.search(text):
            return int(found[2])
    # A program may only offer an engine, as an option that the command doesn't give.
    code = "\n".join(text for file, text in texts.items() if file.suffix == ".py")
    recipes = (UNSET_KEY.sub("", text) for file, text in texts.items() if file.suffix.lower() in RECIPES)
    asked = " ".join([*words, *recipes]).lower()
    if "deepspeed" in asked or USES_DEEPSPEED.search(code):
        return USUAL_STAGE
    if "fsdp" in asked or "fully_shard(" in code:
        return FSDP2
    return USUAL_STAGE if "{stage}" in asked else DDP
