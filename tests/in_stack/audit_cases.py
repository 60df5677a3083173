"""The audit's arithmetic and the layouts, through torch's engine. tests/real/test_audit.py runs these."""

import contextlib
import copy
import json
import sys
import tempfile
import traceback

import torch

from probe import engines
from probe.audit.observer import Observer
from probe.audit.watcher import Watcher
from probe.base.patching import Patches
from probe.checkpoints.state import overwrite, state_of
from probe.engines.layout import Layout, Master, Piece, WeightSplit
from probe.engines.pytorch.engine import TorchEngine
from probe.engines.pytorch.stepping import Stepping
from probe.tensors import views
from probe.tensors.views import SAMPLE_SIZE, sample_positions
from probe.trace.sketches import sketches
from probe.training.observing import Judging
from zeromatrix.protocol.trace import FOLD_WIDTH

OPTIMIZERS = [
    lambda weights: torch.optim.SGD(weights, lr=0.01, momentum=0.8, dampening=0.1, weight_decay=0.1),
    lambda weights: torch.optim.Adam(weights, lr=1e-3, weight_decay=0.1, amsgrad=True),
    lambda weights: torch.optim.AdamW(weights, lr=1e-3, maximize=True),
    lambda weights: torch.optim.Adagrad(weights, lr=0.01, lr_decay=0.1),
]


class Linear(torch.nn.Module):
    """Its gradients are its inputs, so a test knows them exactly."""

    def __init__(self, values):
        super().__init__()
        self.weights = torch.nn.ParameterList([value.clone() for value in values])
        self.frozen = torch.nn.Parameter(torch.ones(3), requires_grad=False)

    def forward(self, gradients):
        return sum((weight * each).sum() for weight, each in zip(self.weights, gradients) if each is not None)


def drawn(seed, shapes=((), (0,), (7,), (30, 40), (90, 70), (3, 50, 80))):
    generator = torch.Generator(device="cpu").manual_seed(seed)
    return [torch.randn(shape, generator=generator, device="cpu") for shape in shapes]


class Plain(TorchEngine):
    """`splits` has the whole shape and this rank's part of each weight that is split."""

    def __init__(self, module, optimizer, accumulation, splits=()):
        super().__init__(module, module, optimizer)
        self.accumulation, self._micro_steps = accumulation, 0
        for weight in TorchEngine.layout(self).weights:
            weight.shape, weight.split = dict(splits).get(weight.name, (weight.shape, None))

    def backward(self, loss):
        (loss / self.accumulation).backward()

    def step(self):
        self._micro_steps += 1
        if self._micro_steps % self.accumulation == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()


class Keeping(Watcher):
    def __init__(self):
        self.steps = []

    def step_ends(self, step):
        self.steps.append(step)


@contextlib.contextmanager
def audited(engine, checks=("gradients", "update")):
    keeping, patches = Keeping(), Patches()
    observer = Observer(lambda number: [Judging(list(checks)), keeping])
    engine.follow(Stepping(patches))
    observer.attach(engine)
    try:
        yield keeping.steps
    finally:
        observer.stop()
        patches.undo()


def plain(optimizer=OPTIMIZERS[1], accumulation=2, values=None, **more):
    module = Linear(values or drawn(0))
    return Plain(module, optimizer(list(module.weights)), accumulation=accumulation, **more)


def train(engine, steps=2, between=lambda number: None, gradients=drawn, **options):
    with audited(engine, **options) as audited_steps:
        for number in range(1, 1 + steps * engine.accumulation):
            engine.backward(engine.native(gradients(number)))
            between(number)
            engine.step()
    assert len(audited_steps) == steps
    return audited_steps


def failures(steps):
    found = [(name, each) for step in reversed(steps) for name, each in step.outcomes.items()]
    return {name: outcome.detail for name, outcome in found if outcome.status != "passed"}


def folds(tensors):
    padded = [torch.nn.functional.pad(each.flatten(), (0, -each.numel() % FOLD_WIDTH)) for each in tensors]
    return torch.stack([each.view(-1, FOLD_WIDTH).sum(0) for each in padded])


def samples(tensors):
    picked = [each.detach().flatten()[sample_positions(each.numel())] for each in tensors]
    return torch.stack([torch.nn.functional.pad(each, (0, SAMPLE_SIZE - len(each))) for each in picked])


def tables(step):
    return [step.gradients.autograd_grad, step.gradients.optimizer_grad, step.masters_before, step.masters_after]


def assert_add_up(parts, whole):
    for number, table in enumerate(tables(whole)):
        torch.testing.assert_close(sum(tables(part)[number] for part in parts), table, atol=1e-4, rtol=1e-4)


def case_the_tables_hold_the_folds_and_samples_also_with_no_check_on():
    engine = plain()
    (step,) = train(engine, steps=1, checks=())
    mean = [(first + second) / 2 for first, second in zip(drawn(1), drawn(2))]
    for found, right in zip(
        tables(step), [folds(mean), folds(mean), samples(drawn(0)), samples(engine.module.weights)]
    ):
        torch.testing.assert_close(found, right)
    torch.testing.assert_close(step.gradients.optimizer_norms.float(), torch.stack([each.norm() for each in mean]))
    assert [settings["weight_decay"] for settings in step.settings] == [0.1] * 6
    assert abs(step.loss - float(Linear(drawn(0))(mean).detach())) < 1e-3


def case_right_training_passes_with_each_optimizer():
    for optimizer in OPTIMIZERS:
        steps = train(plain(optimizer), steps=3)
        assert all(step.outcomes[name].figure < 1e-5 for step in steps for name in ("gradients", "update"))


def case_weights_that_sit_out_some_steps_pass():
    def some_missing(number):
        return [None if (number + at) % 3 == 0 else each for at, each in enumerate(drawn(number))]

    assert failures(train(plain(accumulation=1), steps=5, gradients=some_missing)) == {}


def case_a_lost_micro_step_fails_gradients_and_names_the_weight():
    engine = plain()
    found = failures(train(engine, between=lambda number: number == 3 and engine.module.weights[3].grad.zero_()))
    assert list(found) == ["gradients"] and "at step 2" in found["gradients"]
    assert "beyond rounding for weights.3 (" in found["gradients"] and "weights.4" not in found["gradients"]


def half_precision_outcome(dtype, micro_steps, likeness, lost=0):
    """`likeness` is the size of what the micro-steps' gradients share, against that of the rest."""
    shapes = ((), (7,), (30, 40), (90, 70))
    engine = plain(OPTIMIZERS[0], micro_steps, [each.to(dtype) for each in drawn(0, shapes)])

    def gradients(number):
        return [(likeness * shared + own).to(dtype) for shared, own in zip(drawn(0, shapes), drawn(number, shapes))]

    def losing(number):
        for weight in engine.module.weights if number == lost else ():
            weight.grad = None

    return train(engine, 1, losing, gradients, checks=["gradients"])[0].outcomes["gradients"]


def case_long_sums_in_16_bits_stay_far_below_their_limit():
    for dtype in (torch.bfloat16, torch.float16):
        for micro_steps, likeness in ((4, 1), (32, 0), (32, 1), (32, 100), (256, 0), (256, 1), (128, 100)):
            outcome = half_precision_outcome(dtype, micro_steps, likeness)
            assert outcome.status == "passed" and 3 * outcome.figure < outcome.limit, (micro_steps, likeness, outcome)


def case_a_few_micro_steps_that_are_lost_in_16_bits_fail():
    for dtype in (torch.bfloat16, torch.float16):
        for micro_steps, likeness, lost in ((32, 0, 1), (32, 1, 1), (32, 10, 2), (32, 100, 4), (256, 0.1, 8)):
            outcome = half_precision_outcome(dtype, micro_steps, likeness, lost)
            assert outcome.status == "failed", (micro_steps, likeness, lost, outcome)


def case_a_wrong_update_fails_update_and_names_the_weight():
    engine = plain()

    def without_decay(optimizer, *_):
        engine.module.weights[4].data.mul_(1.0001)

    engine.optimizer.register_step_post_hook(without_decay)
    found = failures(train(engine))
    assert list(found) == ["update"] and "settings give, for weights.4 (" in found["update"]


def case_a_frozen_weight_may_be_moved_by_the_script_but_not_by_the_step():
    engine = plain()
    assert not failures(train(engine, between=lambda _: engine.module.frozen.data.add_(1)))
    engine = plain()
    engine.optimizer.register_step_post_hook(lambda *_: engine.module.frozen.data.add_(1))
    assert failures(train(engine)) == {"update": "at step 1 frozen weights moved: frozen"}


def case_clipping_by_the_script_is_followed():
    engine = plain(accumulation=1)
    steps = train(engine, between=lambda _: torch.nn.utils.clip_grad_norm_(engine.module.parameters(), 0.5))
    assert [step.outcomes["gradients"].status for step in steps] == ["passed"] * 2
    assert abs(float(steps[0].gradients.optimizer_norms.norm()) - 0.5) < 1e-4


def case_another_edit_by_the_script_is_judged_as_the_backward_pass_left_it():
    engine = plain(accumulation=1)
    (step,) = train(engine, 1, lambda _: torch.nn.utils.clip_grad_value_(engine.module.parameters(), 0.5))
    assert step.outcomes["gradients"].status == "passed" and step.edit.factor < 1
    torch.testing.assert_close(step.gradients.autograd_grad, folds(drawn(1)))


def case_parts_by_rows_or_columns_add_up_to_the_whole():
    shapes = ((30, 40), (90, 70))
    (whole,) = train(plain(values=drawn(0, shapes)), 1, gradients=lambda number: drawn(number, shapes))
    for dimension in (0, 1):
        parts = []
        for own_indices in (slice(0, 11), slice(11, None, 2), slice(12, None, 2)):
            splits = [WeightSplit(dimension, torch.arange(shape[dimension])[own_indices], None) for shape in shapes]

            def own(number, splits=splits):
                pairs = zip(drawn(number, shapes), splits)
                return [each.index_select(split.dimension, split.indices) for each, split in pairs]

            named = {f"weights.{at}": pair for at, pair in enumerate(zip(shapes, splits))}
            parts += train(plain(values=own(0), splits=named), 1, gradients=own)
        assert failures(parts) == {}
        assert_add_up(parts, whole)


class Partitioned(Plain):
    """Steps one stretch of all weights as a flat master, as a rank does under ZeRO."""

    def __init__(self, first, last):
        module = Linear(drawn(0))
        self.stretch = slice(first, last)
        self.master = torch.cat([each.detach().flatten() for each in module.weights])[self.stretch].clone()
        super().__init__(module, OPTIMIZERS[1]([self.master]), accumulation=2)

    def layout(self):
        weights, (master,) = super().layout().weights[1:-1], super().layout().masters
        pieces, offset = [], -self.stretch.start
        for weight in weights:
            weight.group = master.group
            start, end = max(offset, 0), min(offset + weight.size, len(self.master))
            pieces += [Piece(weight, start - offset, end - start, start)] * (start < end)
            offset += weight.size
        return Layout(weights, [Master(self.master, master.group, pieces)], self.mesh)

    def exposed_gradients(self, *, gathers=False):
        return None

    def step(self):
        self.master.grad = torch.cat([each.grad.flatten() for each in self.module.weights])[self.stretch]
        super().step()


def case_the_pieces_of_flat_masters_add_up_to_the_whole():
    (whole,) = train(plain(), 1)
    parts = [train(Partitioned(*ends), 1, checks=())[0] for ends in ((0, 500), (500, 3000), (3000, 3001), (3001, None))]
    for part in parts[1:]:  # every rank has all of autograd's gradient
        part.gradients.autograd_grad.zero_()
    assert_add_up(parts, whole)


def case_a_long_tensor_is_folded_in_chunks():
    (values,) = drawn(1, [(2 * views.CHUNK + 5000,)])
    sums, squares = torch.zeros(FOLD_WIDTH), torch.zeros(())
    views.add_fold(sums, values[700:], 700)
    views.add_fold(sums, values[:700])
    views.add_square_sum(squares, values)
    torch.testing.assert_close(sums, folds([values])[0], atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(squares.double(), values.double().square().sum(), atol=0, rtol=1e-4)
    huge = torch.empty(3 << 31, dtype=torch.bfloat16, device="meta")
    assert max(map(len, views._chunks(huge))) < 1 << 31


def case_a_default_device_does_not_reach_the_audit():
    engine, gradients = plain(OPTIMIZERS[0]), [drawn(number) for number in range(5)]
    with torch.device("meta"):
        assert failures(train(engine, gradients=gradients.__getitem__)) == {}


def case_a_weight_is_read_and_written_by_name():
    engine, value = plain(), drawn(5)[3]
    engine.write_weight("weights.3", value)
    assert torch.equal(engine.read_master("weights.3"), value) and torch.equal(engine.weights.read("weights.3"), value)


def case_a_checkpoint_brings_the_state_back():
    engine = plain()
    train(engine)
    saved = state_of(engine, engine.layout())
    with tempfile.TemporaryDirectory() as folder:
        engine.checkpoints.save(folder)
        overwrite(engine.module, engine.layout())
        new = engine.checkpoints.new_engine()
        assert state_of(new, new.layout()) != saved and new.checkpoints.load(folder)
    assert state_of(new, new.layout()) == saved


def case_a_watcher_hears_of_everything_in_order():
    heard = []
    events = [name for name in vars(Watcher) if not name.startswith("_")]
    listening = type("Listening", (Watcher,), {name: lambda *_, name=name: heard.append(name) for name in events})
    with as_a_script([listening()]):
        module = Linear(drawn(0))
        optimizer = OPTIMIZERS[0](module.weights)
        module(drawn(1)).backward()
        optimizer.step()
    assert heard == [event for event in events if event != "passes_discarded"] and len(heard) == 10


@contextlib.contextmanager
def as_a_script(watchers):
    engines.select("torch")
    observer = Observer(lambda number: watchers)
    observer.follow(engines.adapter())
    try:
        yield
    finally:
        observer.stop()
    assert torch.nn.Module.__call__.__module__.startswith("torch.")


def script_steps(train):
    keeping = Keeping()
    with as_a_script([Judging(["gradients", "update"]), keeping]):
        train()
    return keeping.steps


def case_a_closure_with_a_trial_pass_before_it_is_followed():
    def train():
        module = Linear(drawn(0))
        optimizer = OPTIMIZERS[1](module.weights)
        module(drawn(9)).backward()
        optimizer.zero_grad()
        optimizer.step(lambda: module(drawn(1)).backward())

    (step,) = script_steps(train)
    assert failures([step]) == {} and len(step.outcomes) == 2
    torch.testing.assert_close(step.gradients.autograd_grad, folds(drawn(1)))


def case_two_networks_that_share_a_loss_are_audited_apart():
    def train():
        pair = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 1))
        optimizers = [OPTIMIZERS[1](each.parameters()) for each in pair]
        for sign, optimizer in zip((1, -1, 1, -1), optimizers * 2):
            optimizer.zero_grad()
            (sign * pair[1](pair[0](torch.ones(3)))).backward()
            torch.nn.utils.clip_grad_norm_(pair.parameters(), 0.1)
            optimizer.step()

    steps = script_steps(train)
    assert [[weight.name for weight in step.layout.weights] for step in steps[:2]] == [
        ["0.weight", "0.bias"],
        ["1.weight", "1.bias"],
    ]
    assert failures(steps) == {} and all(len(step.outcomes) == 2 for step in steps) and len(steps) == 4


def case_clipping_before_the_loss_scale_is_taken_out_fails():
    def train():
        module, scaler = Linear(drawn(0, [(7,)])), torch.amp.GradScaler("cpu", init_scale=64.0)
        optimizer = OPTIMIZERS[0](module.weights)
        scaler.scale(module(drawn(1, [(7,)]))).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        scaler.step(optimizer)

    assert list(failures(script_steps(train))) == ["gradients"]


def case_a_lower_precision_of_products_leaves_the_sketches_alone():
    (folds,) = drawn(1, [(8, FOLD_WIDTH)])
    exact = sketches(folds)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(sketches(folds), exact)
    finally:
        torch.set_float32_matmul_precision("highest")


def case_the_audit_leaves_the_training_as_it_is():
    watched = plain()
    alone = copy.deepcopy(watched.module)
    optimizer = OPTIMIZERS[1](list(alone.weights))
    train(watched, steps=1)
    for number in (1, 2):
        (alone(drawn(number)) / 2).backward()
    optimizer.step()
    assert all(map(torch.equal, alone.weights, watched.module.weights))


if __name__ == "__main__":
    errors = {}
    for name, case in [(name, case) for name, case in globals().items() if name.startswith("case_")]:
        try:
            errors[name] = case() or ""
        except Exception:
            errors[name] = traceback.format_exc()
    assert "deepspeed" not in sys.modules
    print(json.dumps(errors))
