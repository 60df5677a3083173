"""How an answer names its adaptations."""

from collections.abc import Iterable

from zeromatrix.model.records import Result
from zeromatrix.pages.answers.report import Brief
from zeromatrix.verdict.adaptations import of_results


def in_headline(results: Iterable[Result]) -> str:
    """As in "for a small copy (2 of 32 layers) on the CPU". Empty if nothing was adapted."""
    return " ".join(dict.fromkeys(adapted.label for _, adapted in of_results(results)))


def briefs(results: Iterable[Result]) -> list[Brief]:
    lines = [f"{name}: {adapted.detail}." for name, adapted in of_results(results)]
    return [Brief("Adapted", lines)] if lines else []


def as_json(results: Iterable[Result]) -> list[dict[str, str]]:
    return [{"name": name, "detail": adapted.detail} for name, adapted in of_results(results)]
