"""Tokens: their scopes, their namespaces, their arrays, and revoking them."""

import contextlib
import hashlib
import itertools
import json
import re

import numpy as np
import pytest

import opyard
from opyard_service.api.server import ROUTES
from opyard_service.publishing.principals import SCOPES
from server.doors import graph_of, open_door, ref, refused, run, tensor
from support.native import DOUBLE, SMALL, c_kernel
from support.servers import server_thread
from support.stores import X, command, contents, serving, sql
from support.waiting import PATIENCE, eventually

ADMIN = "open-sesame"
NAMES = (f"user{number}" for number in itertools.count())
TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ"
KERNEL = "/v1/ops/{op}/kernels/{name}"
MODEL = "/v1/models/{op}"

# What each scope lets a token call, beyond what `read` does. `admin` may call everything.
ALLOWS = {
    "read": {
        *(f"GET /v1/{each}" for each in ("server", "functions", "expanders", "adaptations")),
        *(f"GET /v1/{each}" for each in ("ops", "ops/{op}", "ops/{op}/kernels", "arrays")),
        *(f"GET {KERNEL}", f"GET {KERNEL}/report"),
        "GET /v1/activity",
        *("GET /v1/support", "GET /v1/ops/{op}/example", "POST /v1/ops/{op}/dataflow"),
        *(f"POST /v1/{x}/{y}" for x in ("ops/{op}", "graphs/{id}") for y in ("infer", "explain")),
        *("POST /v1/graphs", "POST /v1/infer", "GET /v1/tensors", "DELETE /v1/tensors/{id}"),
        *("POST /v1/leases/{id}", "DELETE /v1/leases/{id}"),
    },
    "run": {
        *("POST /v1/ops/{op}/run", "POST /v1/graphs/{id}/run", "POST /v1/calls"),
        *("POST /v1/tensors", "GET /v1/tensors/{id}", "GET /v1/arrays/{name}"),
        *("POST /v1/tensors/{id}/wait", "GET /v1/tensors/{id}/shards/{index}"),
    },
    "write": {
        *("PUT /v1/ops/{op}", "DELETE /v1/ops/{op}", "POST /v1/ops/{op}/rollback"),
        *("PUT /v1/arrays/{name}", "DELETE /v1/arrays/{name}", "POST /v1/tensors"),
        f"PUT {MODEL}",
    },
    "kernel": {
        *(f"PUT {KERNEL}", f"DELETE {KERNEL}"),
        *(f"POST {KERNEL}/{each}" for each in ("rollback", "disable", "enable")),
    },
    "admin": {
        *("GET /v1/tokens", "POST /v1/tokens", "DELETE /v1/tokens/{name}"),
        *("GET /v1/registry", "GET /v1/registry/{digest}", "POST /v1/registry"),
    },
}
EVERY_ROUTE = {f"{route.method} {route.path}" for route in ROUTES}
WRITES = (ALLOWS["write"] | ALLOWS["kernel"]) - {"POST /v1/tensors"}


@pytest.fixture(scope="module")
def url(data_dir):
    with server_thread(data_dir, token=ADMIN) as (url, _):
        yield url


@pytest.fixture(scope="module")
def admin(url):
    with door_of("json", url, ADMIN) as door:
        yield door


@pytest.fixture(params=["json", "stream"])
def way(request):
    return request.param


@pytest.fixture
def enter(url, admin, way):
    """Gives a door for a new token, which has the token's name and secret."""
    with contextlib.ExitStack() as doors:

        def enter(*scopes, name=None, **request):
            made = admin("POST /v1/tokens", name=name or next(NAMES), scopes=scopes, **request)
            door = doors.enter_context(door_of(way, url, made["token"]))
            door.name, door.token = made["name"], made["token"]
            return door

        yield enter


def door_of(way, url, token):
    return open_door(way, url, {"Authorization": f"Bearer {token}"})


def refusal(door, route, name="team.absent", **body):
    """What a request gets, if that is a refusal of its token."""
    try:
        door(re.sub(r"\{\w+\}", name, route, count=1).replace("{name}", "k"), **body)
    except opyard.Unauthorized as error:
        return f"{error.status} {error}"
    except (opyard.InvalidCall, opyard.NotFound, opyard.ArrayLost, opyard.Rejected):
        pass
    return ""


def put(door, **body):
    return door("POST /v1/tensors", **tensor("int64", [1, 2]), **body)["id"]


def ids(door):
    return {each["id"] for each in door("GET /v1/tensors")["tensors"]}


def test_the_table_here_has_every_route():
    assert set().union(*ALLOWS.values()) == EVERY_ROUTE


@pytest.mark.parametrize("scope", SCOPES)
def test_a_scope_allows_its_routes_and_no_others(enter, scope):
    door = enter(scope)
    refusals = {route: refusal(door, route) for route in EVERY_ROUTE}
    allowed = EVERY_ROUTE if scope == "admin" else ALLOWS["read"] | ALLOWS[scope]
    assert {route for route, text in refusals.items() if not text} == allowed
    for route in EVERY_ROUTE - allowed:
        needed = " or ".join(each for each in SCOPES if route in ALLOWS[each])
        assert refusals[route] == f"403 The token {door.name} lacks the scope {needed}."


def test_every_write_keeps_to_the_tokens_namespaces(enter):
    door = enter("write", "kernel", namespaces=["team", "lab.ann"])
    for route in WRITES:
        body = {f"PUT {KERNEL}": {"source": ""}, f"PUT {MODEL}": {"model": ""}}.get(route, {})
        for name in ("team.x", "team.a.b", "team.x@1", "lab.ann.x"):
            assert refusal(door, route, name, **body) == "", (route, name)
        for name in ("add", "team", "team2.x", "Team.x", "lab.x", "lab.ann", "other.team.x"):
            assert "403 " in (text := refusal(door, route, name, **body)), (route, name)
            assert "may write only in team, lab.ann" in text


def test_namespaces_limit_no_reading_or_calling(url, enter):
    with opyard.connect(url, ADMIN) as yard:
        yard.register_op("shared.twice", lambda x: x * 2)
        yard.put(X, name="shared.x")
    with opyard.connect(url, enter("run", "write", namespaces=["mine"]).token) as yard:
        x = yard.get("shared.x")
        mine = yard.register_op("mine.f", lambda y: yard.ops["shared.twice"](y) + x)
        assert (mine(X) == 3 * X).all()


@pytest.fixture(scope="module")
def secrets(url):
    """What a token that reads only `open` must not find, and what it may."""
    with opyard.connect(url, ADMIN) as yard:
        hidden = yard.register_op("closed.secret", lambda x: -x)
        yard.register_op("open.front", lambda x: hidden(x))
        for name in ("closed.secret", "open.x"):
            yard.put(X, name=name)
        yard.using(fuse=False).ops["closed.secret"](X)  # a prepared call serves every token


def test_read_namespaces_hide_the_rest_from_every_route(enter, secrets):
    door = enter("run", "write", "kernel", read_namespaces=["open"], namespaces=["own"])
    listings = (x for x in EVERY_ROUTE - ALLOWS["admin"] if x.startswith("GET") and "{" not in x)
    assert "secret" not in str([door(each) for each in listings])
    assert door("GET /v1/ops", q="secrit")["ops"] == []
    assert list(door("GET /v1/support", ops="closed.secret,closed.secret@1,exp")["ops"]) == ["exp"]
    for route in (x for x in EVERY_ROUTE if "/ops/{op}" in x and x != "PUT /v1/ops/{op}"):
        for name in ("closed.secret", "closed.secret@1", "open.secret"):
            with refused(404, "no op named") as caught:
                door(route.replace("{op}", name).replace("{name}", "k"))
            assert "mean closed" not in str(caught)

    nodes, stored = graph_of("closed.secret", ref("x")), {"id": "closed.secret"}
    form = {"op": "closed.secret", "args": [{}]}
    calls = [{"form": 0, "args": [[1]], "ids": []}]
    branch = {"nodes": nodes}
    for route, body in (
        (f"POST /v1/graphs/{door('POST /v1/graphs', nodes=nodes)['id']}/run", {"args": [[1]]}),
        ("POST /v1/infer", {"graph": branch, "args": [[1]]}),
        ("PUT /v1/ops/own.thief", {"body": branch}),
        (
            "POST /v1/ops/cond/run",
            {"args": [[True, [1]], {"graph": branch}, {"graph": branch}]},
        ),
        ("POST /v1/calls", {"lease": "a", "request_id": "b", "forms": [form], "calls": calls}),
        ("POST /v1/ops/copy/run", {"args": [stored]}),
        ("POST /v1/tensors", stored),
        ("PUT /v1/arrays/own.copy", stored),
        ("GET /v1/arrays/closed.secret", {}),
    ):
        with refused(404, "no (op named|stored array) 'closed.secret"):
            door(route, **body)


def test_a_token_reads_its_namespaces_and_by_default_writes_only_there(url, secrets):
    flags = ("--scope", "run,write", "--read-namespace", "open", "--url", url, "--token", ADMIN)
    token = command("token", "create", next(NAMES), *flags).strip()
    with opyard.connect(url, token) as yard, door_of("json", url, token) as door:
        (listed,) = yard.arrays()
        assert (listed.name, listed.shape, listed.dtype) == ("open.x", (2, 3), np.float32)
        unfused = yard.using(fuse=False)
        assert (unfused.ops["open.front"](yard.get("open.x")).numpy() == -X).all()
        assert [name for name in yard.ops if "." in name] == ["open.front"]
        with refused(403, "only in open"):
            yard.put(X, name="closed.secret", replace=True)
        for path, status in (("front", 200), ("secret", 404), ("closed.secret/stats", 404)):
            assert door.client.get(f"/v2/models/{path}").status_code == status
        asked = (
            door.client.post("/v2/repository/index", json={}),
            door.client.get("/v2/models/stats"),
        )
        assert [("front" in x.text, "secret" in x.text) for x in asked] == [(True, False)] * 2
        assert door.client.get("/metrics").status_code == 403
        whole = door.client.get("/v1/ops", headers={"Authorization": f"Bearer {ADMIN}"})
        cached = {"If-None-Match": whole.headers["ETag"]}
        assert door.client.get("/v1/ops", headers=cached).status_code == 200


@pytest.mark.heavy
def test_a_token_with_read_namespaces_is_told_of_no_other_user_of_a_kernel(data_dir):
    with (
        server_thread(data_dir, token=ADMIN, allow_native_kernels=True) as (url, _),
        opyard.connect(url, ADMIN) as yard,
        door_of("json", url, ADMIN) as admin,
    ):
        yard.register_op("open.double", lambda x: 2 * x)
        yard.register_kernel("open.double", "twice", c_kernel(DOUBLE), when=SMALL)
        limits = {"ann": {}, "eve": {"read_namespaces": ["open"]}}
        told = {}
        for name, limit in limits.items():
            token = admin("POST /v1/tokens", name=name, scopes=["run"], **limit)["token"]
            with opyard.connect(url, token) as own, door_of("json", url, token) as door:
                own.using(kernel="twice").ops["open.double"](X)
                told[name] = door("GET /v1/ops/open.double/kernels/twice")
        told["admin"] = admin("GET /v1/ops/open.double/kernels/twice")
    users = {name: each["versions"][0]["usage"]["tokens"] for name, each in told.items()}
    assert users == {"ann": ["ann"], "eve": ["eve"], "admin": ["ann", "eve"]}


def test_a_token_that_may_only_write_can_publish_weights(url, enter):
    with opyard.connect(url, enter("write").token) as yard:
        plus = yard.register_op("writer.plus", lambda x: x + X)
        yard.put(X, name="writer.x")
        with refused(403, "scope run"):
            plus(X)


def test_a_token_is_stored_as_its_hash_and_outlives_the_server(data_dir, database):
    with serving(data_dir, database, token=ADMIN) as yard:
        access = ("--url", yard.url, "--token", ADMIN)
        kept, gone = (command("token", "create", name, *access).strip() for name in ("a", "b"))
        command("token", "revoke", "b", *access)
    digest = hashlib.sha256(kept.encode()).hexdigest()
    assert sql(database, "SELECT digest FROM opyard_tokens WHERE name = 'a'") == [(digest,)]
    assert not any(secret in str(contents(database)) for secret in (kept, gone, ADMIN))
    with server_thread(data_dir, database=database, token=ADMIN) as (url, _):
        opyard.connect(url, kept).close()
        with refused(401, "revoked"):
            opyard.connect(url, gone)
        with refused(401, "wrong"):
            opyard.connect(url, digest)


def test_revoking_ends_the_tokens_streams_and_no_others(url, admin, enter, way):
    ann, bob = enter("run"), enter("run")
    with door_of("stream", url, ann.token) as one, door_of("stream", url, ann.token) as two:
        run(one, "add", 1, 2)
        admin(f"DELETE /v1/tokens/{ann.name}")
        for stream in (one, two):
            stream.socket.settimeout(PATIENCE)
            assert stream.socket.recv(1) == b""
    with refused(401, "revoked"), door_of(way, url, ann.token) as again:
        again("GET /v1/server")
    run(bob, "add", 1, 2)


@pytest.mark.parametrize("transport", ["stream", "http"])
def test_a_client_is_told_that_its_token_was_revoked(url, admin, transport):
    made = admin("POST /v1/tokens", name=next(NAMES), scopes=["run"])
    with opyard.connect(url, made["token"], transport=transport) as yard:
        held = yard.put(X)
        admin(f"DELETE /v1/tokens/{made['name']}")
        with refused(401, "revoked", opyard.Unauthorized):
            held.numpy()


def test_an_admin_that_revokes_its_own_token_gets_its_answer(enter):
    door = enter("admin")
    assert door(f"DELETE /v1/tokens/{door.name}") == {}


@pytest.mark.parametrize("scopes", [("run", "write", "kernel"), ("admin",)], ids=",".join)
def test_no_token_can_read_anothers_array(enter, scopes):
    ann, bob = enter("run"), enter(*scopes)
    theirs = {"id": (id := put(ann))}
    nodes = [{"name": "v", "op": "variable", "kwargs": theirs}, *graph_of("abs", ref("v"))]
    graph = ann("POST /v1/graphs", nodes=nodes)["id"]
    ann(f"POST /v1/graphs/{graph}/run", args=[0])
    run(ann, "abs", theirs)
    requests = [
        (f"GET /v1/tensors/{id}", {}),
        (f"POST /v1/tensors/{id}/wait", {}),
        ("POST /v1/tensors", theirs),
        ("PUT /v1/arrays/team.copy", theirs),
        ("PUT /v1/ops/team.captures", {"body": {"nodes": nodes}}),
        ("PUT /v1/ops/abs/kernels/k", {"source": "", "cases": [{"expected": [theirs]}]}),
        ("POST /v1/infer", {"graph": {"nodes": nodes}, "args": [0]}),
    ]
    batch = {"lease": "his", "request_id": 0, "forms": [{"op": "abs", "args": [{}]}]}
    requests.append(("POST /v1/calls", {**batch, "calls": [{"form": 0, "args": [theirs]}]}))
    for action in ("run", "infer", "explain"):
        requests.append((f"POST /v1/ops/abs/{action}", {"args": [theirs]}))
        requests.append((f"POST /v1/graphs/{graph}/{action}", {"args": [0]}))
    if "admin" in scopes:
        requests.append(("POST /v1/registry", {"records": [], "arrays": [theirs]}))
    for route, body in requests:
        with refused(403, "belongs to another token"):
            bob(route, **body)


def test_no_token_can_list_free_or_replay_anothers_array(enter):
    ann, bob = enter("run"), enter("run")
    same = {"lease": "lease", "request_id": 1}
    hers, his = put(ann, **same), put(bob, **same)
    assert put(ann, **same) == hers != his
    assert (ids(ann), ids(bob)) == ({hers}, {his})
    with refused(403, "belongs to another token"):
        bob(f"DELETE /v1/tensors/{hers}")
    bob("POST /v1/leases/lease", free=[hers])
    bob("DELETE /v1/leases/lease")
    assert (ids(ann), ids(bob)) == ({hers}, set())


def test_another_token_cannot_keep_an_array_alive(data_dir):
    with (
        server_thread(data_dir, token=ADMIN, lease_seconds=0.1) as (url, _),
        door_of("stream", url, ADMIN) as admin,
    ):
        made = [admin("POST /v1/tokens", name=name, scopes=["run"]) for name in ("ann", "bob")]
        with (
            door_of("stream", url, made[0]["token"]) as ann,
            door_of("stream", url, made[1]["token"]) as bob,
        ):
            id = put(ann, lease="lease")

            def is_gone():
                bob("POST /v1/leases/lease")
                return not refusal(bob, f"GET /v1/tensors/{id}")

            eventually(is_gone)


def test_a_new_token_of_a_revoked_name_does_not_inherit_its_arrays(admin, enter):
    id = put(first := enter("run"))
    admin(f"DELETE /v1/tokens/{first.name}")
    with refused(403, "belongs to another token"):
        enter("run", name=first.name)(f"GET /v1/tensors/{id}")


def test_an_admin_lists_arrays_by_owner_and_frees_them(enter):
    ann, bob, boss = enter("run"), enter("run"), enter("admin")
    hers, his = put(ann), put(bob)
    owners = {each["id"]: each["owner"] for each in boss("GET /v1/tensors")["tensors"]}
    assert (owners[hers], owners[his]) == (ann.name, bob.name)
    boss(f"DELETE /v1/tensors/{hers}")
    assert (ids(ann), ids(bob)) == (set(), {his})


def test_show_prints_who_wrote_and_when(url, admin):
    ann, bob = (admin("POST /v1/tokens", name=next(NAMES), scopes=["write"]) for _ in range(2))
    with opyard.connect(url, ann["token"]) as yard:
        yard.register_op("team.told", lambda x: x + 1)
        yard.put(np.ones(1), name="team.told")
    with opyard.connect(url, bob["token"]) as yard:
        yard.register_op("team.told", lambda x: x + 2, replace=True)
    admin("POST /v1/ops/team.told/rollback")
    printed = command("show", "team.told", "--url", url, "--token", ann["token"])
    assert re.findall(rf"^{TIME} +(\S+) +(.*\S)", printed, re.MULTILINE) == [
        (ann["name"], "registered version 1"),
        (bob["name"], "registered version 2"),
        ("admin", "rolled back to version 1"),
    ]
    assert f"author: {ann['name']}, at " in printed
    (array,) = (each for each in admin("GET /v1/arrays")["arrays"] if each["name"] == "team.told")
    assert array["author"] == ann["name"]
    assert re.fullmatch(TIME, array["created"])


def test_the_token_commands(url, monkeypatch):
    monkeypatch.setenv("OPYARD_URL", url)
    monkeypatch.setenv("OPYARD_TOKEN", ADMIN)
    name, flags = "ann+ci@lab.test", ("--scope", "write,run", "--scope", "kernel")
    secret = command("token", "create", name, *flags, "--namespace", "team,lab").strip()
    assert re.fullmatch(r"opy_[\w-]{43}", secret)
    with pytest.raises(SystemExit, match="already a token"):
        command("token", "create", name)
    with pytest.raises(SystemExit, match="lacks the scope admin"):
        command("token", "list", "--token", secret)
    for _ in range(2):
        assert command("token", "revoke", name) == f"Revoked {name}.\n"
    assert json.loads(command("token", "create", name, "--json"))["token"] != secret

    listing = command("token", "list", "--json")
    old, new = (each for each in json.loads(listing)["tokens"] if each["name"] == name)
    assert (old["scopes"], old["namespaces"]) == (["run", "write", "kernel"], ["team", "lab"])
    assert (new["scopes"], new["namespaces"], new["revoked"]) == (["read", "run"], None, None)
    row = rf"{re.escape(name)} +run,write,kernel +team,lab +\* +{old['created'][:10]} +\d{{4}}-"
    assert re.search(row, command("token", "list"))
    assert secret not in listing


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("create admin", "cannot name a token"),
        ("create anonymous", "cannot name a token"),
        ("create a:b", "cannot name a token"),
        ("create x --scope root", "read, run, write, kernel, admin"),
        ("create x --scope ,", "Scopes are some of"),
        ("create x --namespace team.*", "Namespaces are names"),
        ("create x --namespace ,", "Namespaces are names"),
        ("create x --scope admin --namespace team", "cannot be limited"),
        ("create x --scope admin --read-namespace team", "cannot be limited"),
        ("create x --read-namespace team.*", "Namespaces are names"),
        ("revoke nobody", "no token 'nobody'"),
        ("revoke admin", "OPYARD_ADMIN_TOKEN"),
    ],
)
def test_a_bad_token_command_is_explained(url, arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        command("token", *arguments.split(), "--url", url, "--token", ADMIN)
