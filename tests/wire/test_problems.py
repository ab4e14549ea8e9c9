"""An error keeps its class, status and context across the wire."""

import json
import pickle

import pytest

import opyard
from opyard._core.errors import from_problem, to_problem, within

PUBLIC = opyard.Error.__subclasses__()


@pytest.mark.parametrize("kind", [*PUBLIC, *opyard.InvalidCall.__subclasses__()])
def test_an_error_survives_json_and_pickle(kind):
    error = within("here", kind("why", status=429, node="n"))
    sent = from_problem(json.loads(json.dumps(to_problem(error))))
    for back in (sent, pickle.loads(pickle.dumps(error))):
        assert type(back) is kind
        assert (str(back), back.status, back.context) == ("here: why", 429, {"node": "n"})


def test_each_public_error_has_a_code_of_its_own():
    assert len({kind.code for kind in PUBLIC}) == len(PUBLIC)


def test_what_a_later_server_adds_is_tolerated():
    problem = {"status": 422, "detail": "why", "kind": "new", "extra": 1}
    assert type(from_problem({**problem, "code": "invalid_call"})) is opyard.InvalidCall
    assert type(from_problem({**problem, "code": "new"})) is opyard.Error
