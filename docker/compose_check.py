"""Check docker-compose.yml, which needs no engine. The arguments are Compose's command."""

import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

ROOT = Path(__file__).parents[1]


def services(*options: str, password: str = "", models: str = "") -> dict[str, dict]:
    command = [*sys.argv[1:], *options, "config", "--format=json"]
    environment = {**os.environ, "POSTGRES_PASSWORD": password, "OPYARD_MODELS": models}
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


def check_cluster() -> None:
    found = services("--profile=cluster")
    server, scheduler, worker = (found[each] for each in ("opyard-cluster", "scheduler", "worker"))
    for each in (scheduler, worker):
        assert "ports" not in each, "Dask's ports must not be published."
        assert list(each["networks"]) == ["dask"], "Only the server may reach Dask."
        assert each["build"] == server["build"], "A worker of another version is refused."
    assert "dask" in server["networks"] and "dask" not in found["opyard"]["networks"]
    address = server["environment"]["OPYARD_CLUSTER"]
    assert address in worker["command"]
    assert f"--port={urlsplit(address).port}" in scheduler["command"]


def check_triton() -> None:
    for name, service in services("--profile=*", models="./docs").items():
        if name.startswith("opyard"):
            assert [each["target"] for each in service["ports"]] == [8470, 8480], name
            (mount,) = (each for each in service["volumes"] if each["target"] == "/models")
            assert (mount["type"], mount["read_only"]) == ("bind", True), name
            assert Path(mount["source"]).samefile(ROOT / "docs"), name


def main() -> None:
    plain, every = services(), services("--profile=*")
    assert list(plain) == ["opyard"]
    assert not any(map(reserves_gpus, plain.values())), "A plain `up` must need no GPU."
    assert reserves_gpus(every["opyard-gpu"])
    check_postgres()
    check_cluster()
    check_triton()

    tags = [service["image"] for service in every.values() if "build" in service]
    assert len({*tags}) == len(tags), f"Builds run in parallel, and collide on a tag: {tags}"
    ports = [port for service in every.values() for port in service.get("ports", ())]
    assert {port.get("host_ip") for port in ports} == {"127.0.0.1"}, ports
    assert len({port["published"] for port in ports}) == len(ports), ports
    mounts = (each for service in every.values() for each in service.get("volumes", ()))
    volumes = [each["source"] for each in mounts if not each.get("read_only")]
    assert len({*volumes}) == len(volumes), "Servers on one volume would share a store."
    print(f"The compose file is valid: {', '.join(every)}.")


if __name__ == "__main__":
    main()
