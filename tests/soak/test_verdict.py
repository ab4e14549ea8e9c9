"""The soak fails for each thing that it is there to find."""

import pytest

from soak import verdict
from soak.ledger import Ledger, Promise, Step

AT_REST = verdict.Holdings(memory=1000, threads=9, descriptors=20, processes=2, arrays=0)


def test_a_fault_explains_only_its_own_errors_while_it_lasts(tmp_path):
    windows = [verdict.Window(10, 20, ("Unavailable",), ("writer",))]
    fine = [Step("reader", "right", 0, 1), Step("writer", "Unavailable", 9, 11)]
    strange = [
        Step("writer", "Unavailable", 21, 22),
        Step("writer", "Unavailable", 8, 9),
        Step("reader", "Unavailable", 11, 12),
        Step("writer", "wrong", 11, 12, "1 should be 2"),
    ]
    ledger = Ledger(tmp_path / "ledger")
    for entry in (*fine, Promise("op", "a.b", 1), *strange):
        ledger.add(entry)
    assert verdict.unexplained(ledger.read(Step), windows) == strange
    assert verdict.idle_roles(["reader", "writer"], ledger.read(Step), since=0) == ["writer"]


@pytest.mark.parametrize("name", verdict.Holdings._fields)
def test_growth_of_anything_is_named(name):
    assert verdict.growth(AT_REST, AT_REST) == []
    more = getattr(AT_REST, name) + (51 if name == "memory" else 1)
    (complaint,) = verdict.growth(AT_REST, AT_REST._replace(**{name: more}))
    assert complaint.startswith(name)


def test_an_error_or_a_stray_line_in_the_log_is_a_fault():
    lines = ['{"level": "info"}', '{"level": "error"}', "Segmentation fault"]
    assert verdict.faults_in_log("\n".join(lines)) == lines[1:]
