"""What runs now, for whom, and at what rates."""

import httpx
import pytest

from server.doors import open_door, run
from server.gate import Gated
from support.servers import server_thread
from support.waiting import eventually

ADMIN = {"Authorization": "Bearer a-token-for-this-test"}


@pytest.mark.heavy
def test_calls_are_listed_and_then_counted_and_only_an_admin_sees_whose(data_dir):
    def activity(headers):
        return httpx.get(f"{url}/v1/activity", headers=headers, trust_env=False).json()

    def token(name, **limits):
        body = {"name": name, "scopes": ["run"], **limits}
        made = httpx.post(f"{url}/v1/tokens", json=body, headers=ADMIN, trust_env=False)
        return {"Authorization": f"Bearer {made.json()['token']}"}

    def calls(headers):
        return [(x["caller"], x["op"], x["state"]) for x in activity(headers)["calls"]]

    gated = Gated()
    with server_thread(data_dir, gated.library, token="a-token-for-this-test") as (url, engine):
        gated.url, gated.engine, gated.headers = url, engine, token("ann")
        bob, eve = token("bob"), token("eve", read_namespaces=["eve"])
        with gated.busy("stream") as call:
            second = call(1)
            gated.wait_for(1)
            expected = [("ann", "test.gate", "running"), ("ann", "test.gate", "waiting")]
            assert calls(ADMIN) == calls(gated.headers) == expected
            assert calls(bob) == [(None, *each[1:]) for each in expected]
            assert calls(eve) == []
        second.result()
        with open_door("json", url, eve) as door, pytest.raises(ValueError, match="broadcast"):
            run(door, "add", [1, 2], [1, 2, 3])

        eventually(lambda: sum(activity(ADMIN)["history"]) == 3)
        now, own = activity(ADMIN), activity(eve)
    assert [(x["caller"], x["op"]) for x in own["rates"]] == [("eve", "add")]
    assert (sum(own["history"]), own["total"]["calls_per_second"]) == (1, 0.2)
    assert (now["running"], now["waiting"], now["calls"]) == (0, 0, [])
    rates = {
        (x["caller"], x["op"], x["device"]): (x["calls_per_second"], x["failures_per_second"])
        for x in now["rates"]
    }
    assert rates == {("ann", "test.gate", "cpu"): (0.4, 0), ("eve", "add", None): (0.2, 0.2)}
