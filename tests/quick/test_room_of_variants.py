"""Which simpler runs are tried, by the sizes of the user's own."""

import pytest

from tests.support.rows import bare_result
from zeromatrix.axes import variants
from zeromatrix.axes.axis import NoVariant, OwnRun
from zeromatrix.devices import room
from zeromatrix.model.reasons import Reason
from zeromatrix.protocol.blame import cause_of
from zeromatrix.protocol.trace import EngineHeader, TensorInfo, TraceHeader

GIB = 1 << 30


def own_run(shape, free_gib, *, accelerator="cuda", stage=3, tokens=0.0, micro_batch=1):
    header = TraceHeader([EngineHeader(tensors=[TensorInfo("weight", shape, "bfloat16", trained=True)])])
    row = bare_result().row.changed(accelerator=accelerator, stage=stage, ranks=8, dtype="bf16", steps=8, kind="script")
    return OwnRun(
        row=row,
        header=header,
        micro_batch=micro_batch,
        accumulation=1,
        placeholders=frozenset(),
        has_restart_arguments=False,
        may_restart=False,
        why_no_ending="",
        timeout=1800,
        free_memory=free_gib * GIB,
        config_optimizes=False,
        tokens=tokens,
        generates=False,
    )


def stages(run):
    return [variant.changes.stage for variant in variants.other_stages(run)]


def test_a_lower_stage_is_not_tried_where_the_ranks_would_load_more_than_the_host_holds():
    assert stages(own_run([70_000, 1_000_000], 2000)) == [0, 1, 2]
    with pytest.raises(NoVariant, match="at ZeRO-0 it would take about 1043 GiB of the 500") as refusal:
        stages(own_run([70_000, 1_000_000], 500))
    assert refusal.value.reason is Reason.DOES_NOT_FIT


def test_on_a_cpu_the_optimizers_state_counts_too():
    assert stages(own_run([1000, 1_000_000], 60, accelerator="cpu")) == [1, 2]


def test_a_model_without_tokens_takes_time_on_the_cpu_too():
    assert list(variants.on_cpu(own_run([100, 1000, 3, 3], 500, micro_batch=256)))
    with pytest.raises(NoVariant, match="minutes"):
        list(variants.on_cpu(own_run([10_000, 1000, 3, 3], 500, micro_batch=256)))


def test_the_limit_of_an_older_kind_of_container_is_seen(tmp_path, monkeypatch):
    (tmp_path / "memory.limit_in_bytes").write_text("1048576\n")
    monkeypatch.setattr(room, "CGROUP_LIMITS", [tmp_path / limit.rpartition("/")[2] for limit in room.CGROUP_LIMITS])
    assert room.free_memory() == 1 << 20


def test_nccl_running_out_of_memory_is_known():
    assert cause_of("ncclUnhandledCudaError: Failed to CUDA calloc 10485760 bytes") == "memory"
