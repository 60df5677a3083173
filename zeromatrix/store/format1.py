"""Reads the rows of format 1, which had no checks and named a trial's base only in its stack."""

from zeromatrix.model.records import Check, Row


def row(stored: Row) -> Row:
    measured = [note for note in stored.note.split("; ") if note and "known failure" not in note]
    return stored.changed(
        kind=stored.workload if stored.key.is_suite else "module",
        base_stack=stored.stack.partition("+")[0] if stored.trial else "",
        nodes=1,
        remarks="; ".join(measured),
    )


def checks(stored: Row) -> list[Check]:
    if stored.weight_error is None:
        return []
    return [
        Check(
            workload=stored.workload,
            name="numerics",
            status=stored.status,
            figure=stored.weight_error,
            detail=stored.error,
            phase=stored.phase,
        )
    ]
