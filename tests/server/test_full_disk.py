"""The data folder's disk fills up, and so does the temporary folder, which is on it."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opyard
from server.doors import open_door, refused
from support.disks import SmallDisk
from support.metrics import growth
from support.servers import ServerProcess

pytestmark = pytest.mark.heavy

X = np.arange(2**16, dtype=np.float32)


def assert_holds_what_was_stored(yard):
    assert yard.ops["team.scale"](2).item() == 6
    assert_array_equal(yard.get("team.kept").numpy(), X)
    assert "team.late" not in yard.ops
    with pytest.raises(opyard.NotFound):
        yard.get("team.large")


def test_writes_fail_cleanly_calls_go_on_and_nothing_is_lost(tmp_path):
    environment = {"OPYARD_DATABASE": "", "TMPDIR": str(tmp_path)}
    with contextlib.closing(SmallDisk(tmp_path, 2**25)) as disk:
        server = ServerProcess(tmp_path / "data", env=environment, within=disk.within)
        with server, opyard.connect(server.url, retry_seconds=0) as yard:
            yard.register_op("team.scale", lambda x: x * 2)
            yard.register_op("team.scale", lambda x: x * 3, replace=True)
            yard.put(X, name="team.kept")

            disk.fill(leaving=X.nbytes // 2)
            with refused(503, "disk is full", opyard.Unavailable):  # halfway through
                yard.put(-X, name="team.large")
            disk.fill()
            for write in (
                lambda: yard.register_op("team.late", lambda x: x + 1),
                lambda: yard.rollback("team.scale"),
                lambda: yard.delete("team.kept"),
            ):
                with refused(503, "disk is full", opyard.Unavailable):
                    write()
            with open_door("json", server.url) as door:
                response = door.client.delete("/v1/ops/team.scale")
            assert (response.status_code, response.headers["Retry-After"]) == (503, "1")

            grown = growth(server.url)
            assert_array_equal(yard.jit(lambda x: x * 2 + 1)(X), X * 2 + 1)
            assert_array_equal(yard.jit(lambda x: abs(x - 2) * 3)(X), abs(X - 2) * 3)
            assert grown("compiles_total") == 2
            assert_holds_what_was_stored(yard)

        with server, opyard.connect(server.url) as yard:  # after a kill, and still full
            assert_holds_what_was_stored(yard)
            disk.clear()
            yard.put(-X, name="team.large")
            assert_array_equal(yard.get("team.large").numpy(), -X)
