"""The report that a machine keeps of each kernel's verification."""

import dataclasses

import httpx
import pytest

import opyard
from support.native import DOUBLE, SMALL, c_kernel, native_server, new_op
from support.waiting import eventually


@pytest.mark.heavy
def test_a_report_outlives_the_server_and_is_made_anew_with_its_verdict(tmp_path):
    with native_server(tmp_path) as server, opyard.connect(server.url) as yard:
        op = new_op(yard)
        given = yard.register_kernel(op, "twice", c_kernel(DOUBLE), when=SMALL)

        def kept():
            url = f"{server.url}/v1/ops/{op}/kernels/twice@1/report"
            return httpx.get(url, trust_env=False).json()["report"]

        first = kept()
        assert given.baseline
        for name, value in dataclasses.asdict(given).items():
            assert first[name] == (list(value) if isinstance(value, tuple) else value)
        server.stop()
        server.start()
        assert kept() == first

        for file in list(tmp_path.rglob("*.report")):
            file.unlink()
        assert kept() is None
        server.stop()
        for file in list(tmp_path.rglob("*.verified")):
            file.unlink()
        server.start()
        eventually(kept)
        again = kept()
        assert (again["trials"], again["baseline"]) == (given.trials, given.baseline)
        assert again["version"] == 1
