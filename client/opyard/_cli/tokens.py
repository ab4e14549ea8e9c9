"""`opyard token`."""

import json
import sys
from typing import Annotated

import typer

from opyard._cli.options import AsJson, Token, Url
from opyard._cli.text import print_table
from opyard._client.client import connect
from opyard._client.publishing import path_part

app = typer.Typer(
    help="Create, list and revoke tokens. This needs the scope admin.", no_args_is_help=True
)

Name = Annotated[str, typer.Argument(help="Whose token it is. The history shows this.")]


@app.command()
def create(
    name: Name,
    scope: Annotated[
        list[str] | None,
        typer.Option(
            "--scope", "--scopes", help="read, run, write, kernel, admin.", show_default="read,run"
        ),
    ] = None,
    namespace: Annotated[
        list[str] | None,
        typer.Option(
            "--namespace",
            "--namespaces",
            help="Limit its writes.",
            show_default="all that it may read",
        ),
    ] = None,
    read_namespace: Annotated[
        list[str] | None,
        typer.Option(
            "--read-namespace",
            "--read-namespaces",
            help="Limit what it sees and calls.",
            show_default="all",
        ),
    ] = None,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Make a token, and print it. It is shown only now.

    After a server's first token every caller needs one, so you get an admin token too, on stderr.
    """
    request = {
        "name": name,
        "scopes": _items(scope or ["read,run"]),
        "namespaces": _items(namespace) if namespace else None,
        **({"read_namespaces": _items(read_namespace)} if read_namespace else {}),
    }
    with connect(url, token) as yard:
        reply = yard._caller.request("POST /v1/tokens", request)
    if not reply["is_needed"]:
        print("note: This server also answers callers that have no token.", file=sys.stderr)
    elif reply.get("admin_token"):
        print("note: From now on, every caller of this server needs a token.", file=sys.stderr)
    if reply.get("admin_token") and not as_json:
        print(f"your admin token (shown only now): {reply['admin_token']}", file=sys.stderr)
    print(json.dumps(reply, indent=2) if as_json else reply["token"])


@app.command("list")
def list_tokens(as_json: AsJson = False, url: Url = None, token: Token = None) -> None:
    """List the tokens, without their secrets."""
    with connect(url, token) as yard:
        reply = yard._caller.request("GET /v1/tokens", {})
    if as_json:
        print(json.dumps(reply, indent=2))
        return
    rows = (
        (
            t["name"],
            ",".join(t["scopes"]),
            ",".join(t["namespaces"] or "*"),
            ",".join(t.get("read_namespaces") or "*"),
            *(time.partition("T")[0] for time in (t["created"], t["revoked"] or "")),
        )
        for t in reply["tokens"]
    )
    print_table(("name", "scopes", "namespaces", "reads", "created", "revoked"), rows)


@app.command()
def revoke(name: Name, url: Url = None, token: Token = None) -> None:
    """Revoke a token, and end its streams."""
    with connect(url, token) as yard:
        yard._caller.request(f"DELETE /v1/tokens/{path_part(name, 'a token')}", {})
    print(f"Revoked {name}.")


def _items(options: list[str]) -> list[str]:
    return [item for option in options for item in option.replace(",", " ").split()]
