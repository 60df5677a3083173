"""The choice of cases, the search and the scripts, with made-up outcomes in the place of a stack."""

import ast
import builtins
import hashlib
import itertools
import symtable
import sys

import pytest

from probe.features.cases import PLAIN, VALUES, has, is_valid, name_of, recipe_of, simplest
from probe.features.covering import combinations, cover, narrowed
from probe.features.script import script_of
from probe.features.search import Search
from tests.support.features import only
from zeromatrix.kinds.features import VERSION
from zeromatrix.protocol.features import AXES, features_in
from zeromatrix.protocol.trials import CRASH, HANG, Trial

SMALL = narrowed(
    only(
        "stage=1 stage=2 dtype=bf16 accumulation=3 clipping=on optimizer=adamw optimizer=adam offload=optimizer",
        "model=tied model=unused loss=bypass driver=accelerate scheduler=warmuplr",
    ),
    builds=False,
)
WRONG, RAISES = Trial("failed", "update", "off", 0.5), Trial("failed", "KeyError in step", "KeyError", raised=True)


def cases_of(table):
    return cover(combinations(table), table)


@pytest.fixture(scope="module")
def whole():
    return cases_of(narrowed({}, builds=True))


def searched(faults, table=SMALL):
    tried = []

    def attempt(case):
        assert is_valid(case)
        tried.append(case)
        return next((trial for text, trial in faults.items() if has(case, features_in(text).items())), Trial("passed"))

    search = Search(table, attempt)
    search.run()
    return search, tried


def test_every_pair_is_tried_at_every_stage(whole):
    held = {(case["stage"], *pair) for case in whole for pair in itertools.combinations(case.items(), 2)}
    missing = [
        (stage, one, other)
        for stage in "0123"
        for one, other in itertools.combinations(list(VALUES)[4:], 2)
        if one[0] != other[0] and (stage, one, other) not in held and simplest(dict([("stage", stage), one, other]))
    ]
    assert not missing
    assert all(map(is_valid, whole))
    assert simplest(features_in("stage=2 init=zero.Init")) is None
    assert simplest(features_in("stage=2 optimizer=cpuadam"))["offload"] == "optimizer"


@pytest.mark.parametrize(
    "features",
    [
        "stage=2 accumulation=3 loss=bypass driver=trainer",
        "stage=3 model=frozen checkpointing=nonreentrant persistent=none",
        "stage=3 dtype=bf16 init=zero.Init model=adapters",
        "stage=1 accumulation=3 offload=optimizer model=unused",
    ],
)
def test_triples_are_tried_without_a_build_or_a_compile(whole, features):
    quick = [case for case in whole if not any(VALUES[feature].apart for feature in case.items())]
    assert any(has(case, features_in(features).items()) for case in quick)


def test_other_cases_need_another_version(whole):
    names = "\n".join(map(name_of, whole))
    assert (VERSION, hashlib.sha256(names.encode()).hexdigest()[:12]) == (1, "c59160f4bc32")


def test_the_cases_that_build_say_so_and_can_be_left_out(whole):
    built = {case["optimizer"] for case in whole if name_of(case).endswith("(C++ build)")}
    assert built == {"fusedadam", "cpuadam", "cpuadagrad", "fusedlion", "cpulion"}
    assert not built & {case["optimizer"] for case in cases_of(narrowed({"stage": ["1"]}, builds=False))}


def test_a_right_stack_has_no_cause_and_nothing_unproven():
    search, _ = searched({})
    assert not search.causes()
    assert search.pairs()[1] == 0 < search.pairs()[0]


def test_faults_shrink_and_name_the_stage_only_where_another_passes():
    search, _ = searched({"stage=2 accumulation=3 offload=optimizer": WRONG, "dtype=bf16 model=tied": RAISES})
    assert set(search.causes()) == {"stage=2 accumulation=3 offload=optimizer", "dtype=bf16 model=tied"}
    failed = [each for each in search.judged.values() if each.outcome.status == "failed"]
    assert len(failed) > 2
    assert all(has(each.case, features_in(each.cause).items()) and each.cause for each in failed)


def test_kindred_values_share_a_cause():
    search, _ = searched({"dtype=bf16 optimizer=adam": WRONG, "dtype=bf16 optimizer=adamw": WRONG})
    assert set(search.causes()) == {"dtype=bf16 optimizer=adamw"}
    assert set(searched({"dtype=bf16 optimizer=adam": WRONG})[0].causes()) == {"dtype=bf16 optimizer=adam"}


@pytest.mark.parametrize("hiding", [WRONG, Trial("unsupported", "refused")])
def test_what_one_obstacle_hides_is_covered_again(hiding):
    alone = cases_of(SMALL)
    # Every pair that the first cases hold only together with accumulation.
    hidden = [
        " ".join(map("=".join, each))
        for each in combinations(SMALL)
        if len(each) == 3 and all(name != PLAIN[axis] and axis != "accumulation" for axis, name in each[1:])
        if all(case["accumulation"] == "3" for case in alone if has(case, each))
    ]
    assert hidden
    search, _ = searched({"accumulation=3": hiding, hidden[0]: WRONG})
    assert hidden[0] in search.causes()
    assert ("accumulation=3" in search.causes()) == (hiding is WRONG)


def test_only_the_pairs_that_hold_a_cause_stay_unproven():
    assert searched({"stage=1 dtype=bf16 model=tied": WRONG})[0].pairs()[1] == 1
    lacking, _ = searched({"dtype=bf16": Trial("unsupported", "bf16")})
    assert lacking.pairs()[1] == 0
    assert lacking.pairs()[0] < searched({})[0].pairs()[0]


def test_a_fault_of_the_plain_case_is_the_stage_s():
    search, _ = searched({"stage=1": RAISES})
    assert set(search.causes()) == {"stage=1"}
    assert search.pairs()[1] * 2 == search.pairs()[0]


def test_cases_with_a_known_hang_are_not_waited_for():
    def waits(symptom):
        search, tried = searched({"accumulation=3": Trial("failed", symptom)})
        assert set(search.causes()) == {"accumulation=3"}
        return len({name_of(case) for case in tried if case["accumulation"] == "3"})

    assert waits(HANG) < waits(CRASH) - 10


def test_an_error_is_no_cause():
    search, _ = searched({"model=tied": Trial("error", error="disk full")})
    assert not search.causes()
    assert "error" in {each.outcome.status for each in search.judged.values()}


def _global_names(table):
    own = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return own.union(*map(_global_names, table.get_children()))


@pytest.mark.parametrize("axis", AXES)
def test_a_script_stands_alone(axis):
    for value in AXES[axis]:
        case = simplest({axis: value.name})
        text = script_of(recipe_of(case, 2, "eager"), name_of(case), "one line\nimport evil")
        table = symtable.symtable(text, "script.py", "exec")
        defined = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
        assert _global_names(table) <= defined | {"__file__", *vars(builtins)}
        imports = [node for node in ast.parse(text).body if isinstance(node, ast.Import | ast.ImportFrom)]
        packages = {getattr(node, "module", node.names[0].name).partition(".")[0] for node in imports}
        assert packages - sys.stdlib_module_names == {"torch", "deepspeed"}
        assert ("MoE" in text) == (value.name == "moe")
        assert len(text.splitlines()) < 250
