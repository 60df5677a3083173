"""Gives a pair the further runs that its verdict asks for."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from zeromatrix.base.files import digest
from zeromatrix.kinds.conditions import LINEAGE
from zeromatrix.model.differences import Witness
from zeromatrix.model.records import Result
from zeromatrix.protocol.trace import RESEEDED, RESUMED
from zeromatrix.store.merge import Merged
from zeromatrix.verdict.facts import Pair
from zeromatrix.verdict.rules import needs_of


def with_witnesses(pair: Pair, find: Callable[[Witness], Result | None], places: bool = True) -> Pair:
    """`find` gives a stored or a new run, or None. Without `places`, a difference is not traced to its module."""
    asked = set(pair.witnesses)
    while wanted := [
        each.witness for each in needs_of(pair) if each.witness not in asked and (places or not each.only_places)
    ]:
        asked.add(wanted[0])
        if (found := find(wanted[0])) is not None:
            pair = replace(pair, witnesses={**pair.witnesses, wanted[0]: found})
    return pair


def with_stored_witnesses(
    pair: Pair,
    stores: Sequence[Merged],
    run: Callable[[Merged, Result, Witness, str], Result | None] | None,
    places: bool = True,
) -> Pair:
    """`stores` hold OLD's and NEW's runs. `run` makes a witness that they lack."""

    def find(witness: Witness) -> Result | None:
        assert pair.trained is not None
        at = ("old", "new").index(witness.side)
        own, mark = pair.trained[at], lineage(witness, *pair.trained, handed_over=False)
        key = own.row.key._replace(stack=stack_name(own.row.stack, witness))
        stored = (each for each in stores[at].stored_results(key) if each.row.status == "passed")
        found = next((each for each in stored if each.conditions_of("handover").get(LINEAGE) == mark), None)
        return found or (run and run(stores[at], own, witness, mark))

    return with_witnesses(pair, find, places)


def stack_name(stack: str, witness: Witness) -> str:
    return "+".join([stack, *witness.ways])


def mark(result: Result) -> str:
    """Equal for two runs only if they trained exactly alike."""
    return digest([result.row.definition, result.row.status, result.trace and result.trace.sha256])


def lineage(witness: Witness, old: Result, new: Result, handed_over: bool) -> str:
    """What a stored run must bear to be this witness. With `handed_over`, it got OLD's weights or checkpoint."""
    follows_old = handed_over and (witness.side == "new" or not {RESEEDED, RESUMED}.isdisjoint(witness.ways))
    return digest([mark(old if witness.side == "old" else new), follows_old and mark(old)])
