"""Results with a trace, made from arrays of NumPy without running. Its sketches don't use the probe's code."""

import functools
import zlib
from dataclasses import asdict, dataclass, field, replace

import numpy as np

from tests.support.rows import bare_result
from zeromatrix.kinds.traces import packed
from zeromatrix.model.records import Step
from zeromatrix.protocol.trace import (
    FOLD_WIDTH,
    FREQUENCIES,
    SKETCH_WIDTH,
    EngineHeader,
    ModuleCall,
    TensorInfo,
    TraceHeader,
)

SIZES = {"embed.weight": 3000, "layers.0.q.weight": 1500, "layers.0.k.weight": 700, "layers.0.norm.weight": 64}
MODULES = ("embed", "layers.0.norm", "layers.0.q", "layers.0", "")
STEPS, PLANNED = 6, 40


def sketch(values):
    fold = np.bincount(np.arange(len(values)) % FOLD_WIDTH, values, FOLD_WIDTH)
    coefficients = np.fft.fft(fold)[list(FREQUENCIES)].conj() / np.sqrt(len(FREQUENCIES))
    return np.concatenate([coefficients.real, coefficients.imag])


def marks(values):
    return np.concatenate([sketch(values), [values.mean(), np.sqrt((values**2).mean()), np.abs(values).mean()]])


def drawn(size, *keys):
    return np.random.default_rng(zlib.crc32(repr(keys).encode())).standard_normal(size)


def unchanged(name, step, values):
    return values


@dataclass(frozen=True)
class Run:
    """Each hook gets a name, a step and the right values, and gives this run's."""

    dtype: str = "bfloat16"
    # The size of its rounding errors, and which ones it makes.
    noise: float = 0.0
    rounding: str = ""
    start: object = unchanged
    loss: object = unchanged
    gradient: object = unchanged
    optimizer_gradient: object = unchanged
    update: object = unchanged
    tokens: object = unchanged
    rate: object = unchanged
    output: object = unchanged
    settings: dict = field(default_factory=dict)
    # The tensors that it has, each with the right ones that it is made of.
    tensors: dict = field(default_factory=lambda: {name: [name] for name in SIZES})
    # The values that it would have started from, had it not been given OLD's.
    replaced: dict = field(default_factory=dict)
    draws: int = 0
    steps: range = range(1, STEPS + 1)
    header: dict = field(default_factory=dict)
    engine: dict = field(default_factory=dict)
    failing: tuple = ()
    skipped: tuple = ()
    row: dict = field(default_factory=dict)
    more_tables: dict = field(default_factory=dict)

    def _rounded(self, values, *keys):
        return values * (1 + self.noise * drawn(len(values), self.rounding, *keys))

    def _whole(self, name, step, what, *hooks):
        parts = []
        for part in self.tensors[name]:
            values = drawn(SIZES[part], what, part, step)
            for hook in hooks:
                values = hook(part, step, values)
            parts.append(self._rounded(values, what, part, step) if step else values)
        return np.concatenate(parts)

    def _table(self, what, *hooks):
        return [[self._whole(name, step, what, *hooks) for name in self.tensors] for step in self.steps]

    def _inputs(self):
        tokens = [
            [self.tokens(name, step, (drawn(200, step) * 20).astype(int)) for name in ("input_ids", "labels")]
            for step in self.steps
        ]
        return {
            "input_sizes": [[len(each) for each in step] for step in tokens],
            "input_checksums": [[zlib.crc32(each.tobytes()) for each in step] for step in tokens],
            "input_bags": [[np.bincount(each % 16, minlength=16) for each in step] for step in tokens],
        }

    def _calls(self):
        outputs = [self._rounded(self.output(name, 1, drawn(900, name)), name) for name in MODULES]
        inputs = [np.zeros(900), outputs[0], outputs[1], outputs[0], np.zeros(900)]
        return [[sketch(entered), sketch(returned)] for entered, returned in zip(inputs, outputs, strict=True)]

    def result(self):
        gradients = self._table("gradient", self.gradient)
        given, updates = (
            self._table("gradient", self.gradient, self.optimizer_gradient),
            self._table("update", self.update),
        )
        losses = [self.loss("", step, 3 + self.noise / 20 * drawn(1, self.rounding, step)[0]) for step in self.steps]
        rates = {step: self.rate("", step, 1e-3 * min(1, step / 10)) for step in range(self.steps[0], PLANNED + 1)}
        norms = [[[np.linalg.norm(each) for each in step] for step in table] for table in (gradients, given, updates)]
        tables = {
            "start": [[marks(self._whole(name, 0, "start", self.start)) for name in self.tensors]],
            "groups": [[0] * len(self.tensors)],
            "settings": [[at] * len(self.tensors) for at in range(len(self.steps))],
            "schedule": [[[step, rate] for step, rate in rates.items() if step > self.steps[-1]]],
            "loss": losses,
            "draws": [self.draws] * len(self.steps),
            "gradient_norms": norms[1],
            "update_norms": norms[2],
            "master_roundings": np.zeros_like(norms[2]),
            "calls": [self._calls()],
            **self._inputs(),
            **self.more_tables,
        }
        for name, table in (("autograd_grad", gradients), ("optimizer_grad", given), ("update", updates)):
            tables[name] = [list(map(sketch, step)) for step in table]
        sizes = {name: sum(map(SIZES.get, parts)) for name, parts in self.tensors.items()}
        engine = EngineHeader(
            [TensorInfo(name, [size], self.dtype, trained=True) for name, size in sizes.items()],
            2.0**-7 if self.dtype == "bfloat16" else 2.0**-23,
            [{"lr": rates[step], "weight_decay": 0.1, "betas": [0.9, 0.999], **self.settings} for step in self.steps],
            [1.0] * len(self.steps),
            [False] * len(self.steps),
            {"input_ids": True, "labels": True},
            calls=[ModuleCall(name, 0, "Layer", "model.py:3", [900], [900], self.dtype) for name in MODULES],
        )
        replaced = [TensorInfo(name, [SIZES[name]], self.dtype) for name in self.replaced]
        header = TraceHeader([replace(engine, **self.engine)], replaced, **self.header)
        own = [[marks(values), marks(drawn(SIZES[name], "start", name, 0))] for name, values in self.replaced.items()]
        arrays = {f"0/{name}": np.array(table) for name, table in tables.items()}
        trace = packed(asdict(header), {**arrays, "replaced": np.array(own).reshape(-1, 2, SKETCH_WIDTH + 3)})
        steps = [
            Step(
                workload="mlp",
                step=at + 1,
                loss=loss,
                lr=str(rates[step]),
                memory_mb=9,
                grad_norm=np.linalg.norm(norms[0][at]),
                used_norm=np.linalg.norm(norms[1][at]),
                update_norm=np.linalg.norm(norms[2][at]),
            )
            for at, (step, loss) in enumerate(zip(self.steps, losses, strict=True))
        ]
        fields = {"breaks": None, "model_graphs": None, "dtype": "bf16" if self.dtype == "bfloat16" else "fp32"}
        return bare_result(steps, None, self.failing, self.skipped, **fields | self.row)._replace(trace=trace)


@functools.cache
def usual_trace():
    return Run().result().trace
