"""Check docker-compose.yml, which needs no engine. The arguments are Compose's command."""

import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

ROOT = Path(__file__).parents[1]


def services(*options: str, password: str = "") -> dict[str, dict]:
    command = [*sys.argv[1:], *options, "config", "--format=json"]
    environment = {**os.environ, "POSTGRES_PASSWORD": password}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))["services"]


def reserves_gpus(service: dict) -> bool:
    devices = service.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices")
    return any("gpu" in device["capabilities"] for device in devices or ())


def check_postgres() -> None:
    for password in ("", "p@ss/word"):
        found = services("--profile=postgres", password=password)
        server, database = found["opyard-postgres"], found["postgres"]
        given = server["environment"]["PGPASSWORD"], database["environment"]["POSTGRES_PASSWORD"]
        assert given == (password, password), "Both get the operator's password, and no default."
    assert "ports" not in database, "The database must not be published."
    assert urlsplit(server["environment"]["OPYARD_DATABASE"]).hostname == "postgres"
    assert server["depends_on"]["postgres"]["condition"] == "service_healthy"
    assert database["networks"].keys() <= server["networks"].keys()
    assert database["healthcheck"] and database["volumes"]


def main() -> None:
    plain, every = services(), services("--profile=gpu", "--profile=postgres")
    assert list(plain) == ["opyard"]
    assert not any(map(reserves_gpus, plain.values())), "A plain `up` must need no GPU."
    assert reserves_gpus(every["opyard-gpu"])
    check_postgres()

    ports = [port for service in every.values() for port in service.get("ports", ())]
    assert {port.get("host_ip") for port in ports} == {"127.0.0.1"}, ports
    assert len({port["published"] for port in ports}) == len(ports), ports
    volumes = {service["volumes"][0]["source"] for service in every.values()}
    assert len(volumes) == len(every), "On one volume, only one server would print the token."
    print(f"The compose file is valid: {', '.join(every)}.")


if __name__ == "__main__":
    main()
