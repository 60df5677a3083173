"""`upgrade` between released stacks whose right answers are known."""

import json
import re
import shlex
import shutil

import pytest

from tests.support.scripts import CONFIG, HUGGING_FACE, STACKS, TRAINER, TRAINER_CONFIG
from tests.support.workspace import ROOT, finish, wait_for

pytestmark = [pytest.mark.real, pytest.mark.full]
LOOP = ["--", "loop.py", "ds.json"]
FINE_TUNING = ["--", *shlex.split(TRAINER.replace("{ds_config}", "ds.json"))]


def prepare(real, config, stage=2, **stacks):
    shutil.copytree(ROOT / "tests/scripts", real.folder, dirs_exist_ok=True)
    zero = {**config.get("zero_optimization", {}), "stage": stage}
    real.write("ds.json", json.dumps({**config, "zero_optimization": zero}))
    for name, lines in stacks.items():
        real.write(f"{name}.txt", "\n".join(lines))


def with_deepspeed(version, *more):
    return ["torch==2.8.0", f"deepspeed=={version}", *more]


def upgrade(real, *words, expect):
    return real.run("upgrade", "--python=>=3.10,<3.14", "--steps=4", "--ranks=1", "--json", *words, expect=expect).json


def factors(answer, level):
    return [each["factor"] for each in answer["findings"] if each["level"] == level and "factor" in each]


def test_a_safe_upgrade_of_everything_is_go_and_shows_its_factor(real):
    prepare(real, TRAINER_CONFIG, old=STACKS["old"], new=STACKS["new"])
    answer = upgrade(real, "old.txt", "new.txt", "--stage=2", "--stage=3", *FINE_TUNING, expect=0)
    # The new Trainer divides by the 23 predicted tokens of a sample, and the old one by all 24.
    assert factors(answer, "change") == pytest.approx([24 / 23] * 2, abs=0.01)
    assert answer["parts"]["checkpoints"] == "go" and "checkpoint" not in json.dumps(answer["not_checked"])


def test_it_names_the_release_that_loses_the_accumulation_and_survives_an_interrupt(real):
    old, new = (
        with_deepspeed("0.17.5", "six==1.16.0", "idna==3.10"),
        with_deepspeed("0.18.2", "six==1.17.0", "idna==3.11"),
    )
    prepare(real, CONFIG, old=old, new=new)
    first = real.start("upgrade", "--python=>=3.10,<3.14", "--steps=4", "--ranks=1", "old.txt", "new.txt", *LOOP)
    wait_for(lambda: len(real.runs()) >= 4)
    first.terminate()
    assert "goes on" in finish(first, 130).err
    answer = upgrade(real, "old.txt", "new.txt", "--resume", *LOOP, expect=1)
    assert answer["culprits"] == [{"package": "deepspeed", "last_good": "0.17.5", "first_bad": "0.17.6"}]
    first = answer["known_faults"][0]
    assert (first["change"], first["applies"], first["cause"]) == ("brings", "yes", "stage=2 accumulation=3")
    assert answer["newest_go"] == {"deepspeed": "0.17.5", "idna": "3.11", "six": "1.17.0"}
    runs = [run for run in real.runs() if not re.search(r"\+nudged|\+finishing", (run / "run.json").read_text())]
    sessions = [json.loads((run / "run.json").read_text())["session"] for run in runs]
    assert sum("deepspeed-0.18.2" in name for name in sessions) == 1
    # Both sides and the proof of the pins have every check, and the trials between them only what they need.
    trials = [name for name in sessions[:-1] if "+deepspeed-" in name]
    exported = ["export,passed" in (run / "checks.csv").read_text() for run in runs]
    assert trials and trials == [name for name, has_export in zip(sessions, exported, strict=True) if not has_export]


def test_a_changed_default_is_named_with_the_value_that_restores_it(real):
    unset = {key: value for key, value in CONFIG.items() if key != "gradient_clipping"}
    prepare(real, unset, old=with_deepspeed("0.19.2"), new=with_deepspeed("0.19.3"))
    answer = upgrade(real, "old.txt", "new.txt", "--no-search", *LOOP, expect=1)
    assert any('with "gradient_clipping": 0.0 in ds.json' in each["text"] for each in answer["findings"])
    prepare(real, CONFIG)
    upgrade(real, "old.txt", "new.txt", *LOOP, expect=0)


def test_a_wrong_scale_shows_as_its_factor_and_its_mend_as_a_gain(real):
    stacks = {f"ds{last}": with_deepspeed(f"0.18.{last}", "transformers==4.57.1", *HUGGING_FACE) for last in (2, 3, 4)}
    prepare(real, TRAINER_CONFIG, 3, **stacks)
    assert factors(upgrade(real, "ds2.txt", "ds3.txt", "--no-search", *FINE_TUNING, expect=1), "no-go") == [0.25]
    assert {each["level"] for each in upgrade(real, "ds3.txt", "ds4.txt", *FINE_TUNING, expect=0)["findings"]} == {
        "gain"
    }


def test_weights_that_stay_gathered_cost_memory(real):
    limits = ["param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size", "max_live_parameters"]
    # On one rank nothing is copied to gather it. In one large sub-group, the optimizer's step would be the peak.
    zero = {"reduce_bucket_size": 100_000, "sub_group_size": 100_000, **{f"stage3_{name}": 0 for name in limits}}
    prepare(real, {**CONFIG, "zero_optimization": zero}, 3, old=with_deepspeed("0.17.1"), new=with_deepspeed("0.16.0"))
    real.write(
        "deep.py",
        """
        import sys, deepspeed, torch, torch.utils.checkpoint

        class Deep(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = torch.nn.ModuleList(torch.nn.Linear(512, 512) for _ in range(12))

            def forward(self, x):
                for layer in self.layers:
                    x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=True).tanh()
                return x

        torch.manual_seed(0)
        model = Deep()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=sys.argv[1])[0]
        while True:
            engine.backward(engine(torch.randn(8, 512, dtype=torch.bfloat16, requires_grad=True)).square().mean())
            engine.step()
        """,
    )
    answer = upgrade(real, "old.txt", "new.txt", "--no-search", "--ranks=2", "--", "deep.py", "ds.json", expect=1)
    assert answer["parts"]["cost"] == "no-go"


def test_a_dropped_argument_is_no_go_with_its_line_and_its_release(real):
    old, new = (
        with_deepspeed("0.18.4", f"transformers=={version}", HUGGING_FACE[0]) for version in ("4.57.5", "5.1.0")
    )
    prepare(real, TRAINER_CONFIG, old=old, new=new)
    script = real.folder / "trainer.py"
    text = script.read_text().replace("train_dataset=texts)", "train_dataset=texts, tokenizer=None)")
    script.write_text(text)
    line = next(number for number, each in enumerate(text.splitlines(), 1) if "tokenizer=" in each)
    answer = upgrade(real, "old.txt", "new.txt", *FINE_TUNING, expect=1)
    assert f"'tokenizer' (at trainer.py:{line}:" in answer["findings"][0]["text"]
    assert [(each["package"], each["first_bad"]) for each in answer["culprits"]] == [("transformers", "5.0.0")]
    assert answer["newest_go"]["transformers"].startswith("4.57.")
