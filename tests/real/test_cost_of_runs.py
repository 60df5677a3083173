"""What the runs of one `parity` write, read and share."""

import os
import re

import pytest

from tests.real.test_adaptations import parity
from tests.support.parity import statuses
from tests.support.scripts import fine_tune, scripts

pytestmark = [pytest.mark.real, pytest.mark.full]
NOTING = """
import sys, torch, habits
load = torch.load
def loading(file, **options):
    if torch.is_tensor(loaded := load(file, **options)):
        print("loads a weight", flush=True)
    return loaded
torch.load = loading
if sys.argv[1] == "unseeded":
    torch.seed()
net, model, optimizer = habits.started()
for x, y in habits.batches():
    habits.step(optimizer, torch.nn.functional.cross_entropy(model(x), y))
"""
SIZING = """
import torch, habits
from zeromatrix_probe.checkpoints import room
sizes = room.sizes
def noting(layout):
    print("optimizer bytes", (result := sizes(layout)).optimizer, flush=True)
    return result
room.sizes = noting
net, model, optimizer = habits.started(torch.nn.Linear(habits.WIDTH, 100, bias=False))
for x, y in habits.batches():
    habits.step(optimizer, torch.nn.functional.cross_entropy(model(x), y))
"""
IMPORTING_LATE = """
import gc, weakref, torch, peft
from zeromatrix_probe.base.models import outermost_modules
is_hidden = not any(one is peft.TABLE for one in gc.get_objects())
teacher = torch.nn.Linear(2, 2)
teacher.cycle = [teacher]
import trl, habits
is_found, reference = teacher in outermost_modules(), weakref.ref(teacher)
del teacher
gc.collect()
print(f"table hidden {is_hidden}, model found {is_found}, collected {not reference()}, collector on {gc.isenabled()}")
net, model, optimizer = habits.started()
for x, y in habits.batches():
    habits.step(optimizer, torch.nn.functional.cross_entropy(model(x), y))
"""


def logs(work):
    return "".join((run / "log.txt").read_text() for run in work.runs())


def test_only_the_run_that_is_resumed_saves_a_checkpoint(real):
    scripts(real, {"it": fine_tune()}, "new", stages=[2], ranks=1, steps=8, checks={"export": False, "settings": False})
    script = (real.folder / "fine_tune.py").read_text()
    noting = "import transformers; save = transformers.Trainer._save_checkpoint\n"
    noting += "transformers.Trainer._save_checkpoint = lambda *args: (print('Trainer saves'), save(*args))\n"
    real.write("fine_tune.py", noting + script)
    answer = real.run("parity", "--json", "--only=restart", "--only=kernels").json
    assert statuses(answer) == {"restart": "passed", "kernels": "passed"}
    assert logs(real).count("Trainer saves") == 1


@pytest.mark.parametrize("start", ["seeded", "unseeded"])
def test_a_variant_reads_only_the_weights_that_differ_from_its_own(real, start):
    real.write("noting.py", NOTING)
    parity(real, f"noting.py {start}", "--ranks=2", "--only=ranks")
    assert ("loads a weight" in logs(real)) == (start == "unseeded")


def test_ddps_equal_copies_take_room_only_once(real):
    real.write("sizing.py", SIZING)
    scripts(real, {"it": {"script": "sizing.py"}}, stages=["ddp"], ranks=2)
    real.run("run")
    weights_and_two_moments = 3 * 4 * 16 * 100
    assert {round(float(size) / weights_and_two_moments) for size in re.findall(r"bytes (\S+)", logs(real))} == {1}


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
@pytest.mark.parametrize(("writes", "is_beside"), [([], True), (["--writes=notes"], False)])
def test_axes_run_side_by_side_unless_the_script_really_writes(real, writes, is_beside):
    scripts(real, {"it": fine_tune()}, "new", stages=[2], ranks=1)
    said = real.run("parity", "--only=stage", "--only=kernels", *writes).err
    second_starts = max(said.index(words) for words in ("under DDP]", "with plain kernels]"))
    assert (said.count(": passed", 0, second_starts) == 1) == is_beside


def test_a_model_that_is_built_before_a_library_is_imported_is_still_found_and_collected(real):
    real.write("peft.py", "TABLE = [[] for _ in range(1000)]")
    real.write("trl.py", "")
    real.write("late.py", IMPORTING_LATE)
    scripts(real, {"it": {"script": "late.py"}}, stages=["ddp"], ranks=1)
    real.run("run")
    assert "table hidden True, model found True, collected True, collector on True" in logs(real)
