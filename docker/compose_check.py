"""Check docker-compose.yml, which needs no engine. The arguments are Compose's command."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def services(*options: str) -> dict[str, dict]:
    command = [*sys.argv[1:], *options, "config", "--format=json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT))["services"]


def reserves_gpus(service: dict) -> bool:
    devices = service.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices")
    return any("gpu" in device["capabilities"] for device in devices or ())


def main() -> None:
    plain, both = services(), services("--profile=gpu")
    assert "opyard" in plain
    assert not any(map(reserves_gpus, plain.values())), "A plain `up` must need no GPU."
    assert reserves_gpus(both["opyard-gpu"])

    ports = [port for service in both.values() for port in service.get("ports", ())]
    assert {port.get("host_ip") for port in ports} == {"127.0.0.1"}, ports
    assert len({port["published"] for port in ports}) == len(ports), ports
    cpu, gpu = (both[name]["volumes"][0]["source"] for name in ("opyard", "opyard-gpu"))
    assert cpu != gpu, "On one volume, only one of the servers would print the token."
    print(f"The compose file is valid: {', '.join(both)}.")


if __name__ == "__main__":
    main()
