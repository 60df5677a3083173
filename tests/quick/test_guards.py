"""A guard fits the library's release, or the run stops. The libraries here are sketches of releases to come."""

import pytest

from tests.support.sandbox import Place

GUARDED = """
sys.path.insert(0, "site")
try:
    {}
except BaseException:
    pass
"""
ARGUMENTS = """
import dataclasses
@dataclasses.dataclass
class TrainingArguments:
    output_dir: str = "out"
    report_to: str = "wandb"
    push_to_hub: bool = True
    def __post_init__(self):
        self.frozen = True
    def __setattr__(self, name, value):
        assert not hasattr(self, "frozen")
        super().__setattr__(name, value)
"""
TRAINER = """
class Trainer:
    def __init__(self, model=None, args=None): print(args.report_to, args.push_to_hub, args.output_dir == "out")
    def train(self, resume_from_checkpoint=None): pass
    def push_to_hub(self): print("published")
"""
TRANSFORMERS = {
    "transformers/__init__.py": "",
    "transformers/training_args.py": ARGUMENTS,
    "transformers/trainer.py": TRAINER,
}
TRAINING = (
    "from transformers import trainer as t, training_args as a; t.Trainer(None, a.TrainingArguments()).push_to_hub()"
)
RENAMED = {
    "a function": ({"wandb.py": "def start(mode=None): print('online')"}, "import wandb; wandb.start()"),
    "an argument": ({"wandb.py": "def init(how=None, **more): print('online')"}, "import wandb; wandb.init()"),
    "a method": ({**TRANSFORMERS, "transformers/trainer.py": TRAINER.replace("push_to_hub(", "publish(")}, TRAINING),
    "a field": ({**TRANSFORMERS, "transformers/training_args.py": ARGUMENTS.replace("report_to", "log_to")}, TRAINING),
    "a module": ({"accelerate/__init__.py": "", "accelerate/core.py": ""}, "import accelerate; print('on')"),
}


def guarded(tmp_path, files, line, status):
    place = Place(tmp_path)
    for name, text in files.items():
        (place.project / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        (place.project / "site" / name).write_text(text)
    return place.run(GUARDED.format(line), status), place.state()["error"]


@pytest.mark.parametrize("name", RENAMED)
def test_a_rename_stops_the_run_even_if_the_script_catches_everything(tmp_path, name):
    out, error = guarded(tmp_path, *RENAMED[name], "error")
    assert out == "" and "zeromatrix can't guard" in error


def test_frozen_arguments_are_guarded(tmp_path):
    assert guarded(tmp_path, TRANSFORMERS, TRAINING, "passed")[0] == "[] False False\n"


def test_a_new_method_of_the_hub_does_nothing(tmp_path):
    api = "class HfApi:\n def shred(self): print('shredded')\n"
    api += " def list_new(self): print('listed')\napi = HfApi()\nshred = api.shred"
    files = {"__init__.py": "", "constants.py": "ENDPOINT = 'http://hub.invalid'", "hf_api.py": api}
    line = "from huggingface_hub import hf_api; hf_api.shred(); hf_api.api.shred(); hf_api.api.list_new()"
    files = {f"huggingface_hub/{name}": text for name, text in files.items()}
    assert guarded(tmp_path, files, line, "passed")[0] == "listed\n"
