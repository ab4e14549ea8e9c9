"""POST /v1/calls: calls in order, with ids that the caller chooses."""

import hashlib
import itertools
import uuid

import pytest

from server.doors import array_of, graph_of, open_door, ref, refused

ROUTE = "POST /v1/calls"
KEEP = {"keep": True}
ADD = {"op": "add", "args": [{}, {}], "options": KEEP}
TAKE = {"op": "take", "args": [{}, {}], "options": KEEP}
ASSIGN = {"op": "assign", "args": [{}, {}], "options": KEEP}


class Batches:
    def __init__(self, door):
        self.door, self.lease, self.numbers = door, uuid.uuid4().hex, itertools.count()
        prefix = hashlib.sha256(self.lease.encode()).hexdigest()[:16]
        self.a, self.b, self.c = (f"{prefix}-{number}" for number in range(3))

    def __call__(self, forms, *calls, **body):
        keys = ("form", "args", "ids", "free")
        calls = [dict(zip(keys, call, strict=False)) for call in calls]
        body = {"lease": self.lease, "request_id": next(self.numbers), **body}
        return self.door(ROUTE, forms=forms, calls=calls, **body)

    def value(self, id):
        return array_of(self.door(f"GET /v1/tensors/{id}")).tolist()


@pytest.fixture(params=["stream", "json"])
def batch(request, server):
    with open_door(request.param, server.url) as door:
        yield (batches := Batches(door))
        door(f"DELETE /v1/leases/{batches.lease}")


def test_calls_read_each_others_results_and_a_repeat_runs_nothing(batch):
    a, b, c = batch.a, batch.b, batch.c
    negated = {"graph": {"nodes": graph_of("negative", ref("x"))}, "options": KEEP}
    for _ in range(2):
        done = 0
        calls = [
            (0, [[1, 2], 1], [a]),
            (1, [{"id": a}], [b]),
            (0, [{"id": a}, {"id": a}], [c], [b]),
            (2, [{"id": a}, {"id": c}]),
        ]
        while done < len(calls):  # the server stops early if planning is slow
            reply = batch([ADD, negated, ASSIGN], *calls[done:], request_id=done, read=a)
            done += reply["done"]
        assert array_of(reply["read"]).tolist() == [4, 6]
    with refused(404, "freed"):
        batch.value(b)


def test_it_stops_before_a_failure_which_the_next_request_raises(batch):
    calls = [(0, [[1, 2], 1], [batch.a]), (1, [{"id": batch.a}, [2]], [batch.b])]
    calls.append((0, [1, 1], [batch.c]))
    assert batch([ADD, TAKE], *calls, read=batch.a) == {"done": 1}
    with refused(422, "out of bounds"):
        batch([ADD, TAKE], *calls[1:])
    assert batch.value(batch.a) == [2, 3]
    assert batch([ADD], calls[2], read=batch.b) == {"done": 1}


def test_a_bad_batch_is_refused(batch):
    other = Batches(batch.door)
    batch([ADD], (0, [1, 2], [batch.a]))
    split = {"op": "split", "args": [{}, 2], "options": KEEP}
    for status, cause, form, call in [
        (409, "no other tensor has", ADD, (0, [5, 5], [batch.a])),
        (409, "no other tensor has", split, (0, [[5, 5]], [batch.b, batch.b])),
        (422, "an id starts with", ADD, (0, [1, 2], [other.a])),
        (422, "should match pattern", ADD, (0, [1, 2], ["team.vectors"])),
        (422, "no form 1", ADD, (1, [1, 2])),
        (422, "takes 2 tensors", ADD, (0, [1])),
        (422, "needs the option keep", {**ADD, "options": {}}, (0, [1, 2], [batch.b])),
        (422, "no profile", {**ADD, "options": {"profile": True}}, (0, [1, 2])),
        (422, "in the place of each tensor", {**ADD, "args": [{}, [1]]}, (0, [1, 2])),
        (422, "or else a graph", {}, (0,)),
        (422, "should be an object", 3, (0,)),
        (404, "no op named", {"op": "nothing"}, (0,)),
    ]:
        with refused(status, cause):
            batch([form], call)
    assert batch.value(batch.a) == 3
