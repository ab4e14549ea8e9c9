"""Options that several commands share."""

from typing import Annotated

import typer

Url = Annotated[
    str | None, typer.Option(help="The server.", show_default="OPYARD_URL, or loopback")
]
Token = Annotated[str | None, typer.Option(help="Its token.", show_default="OPYARD_TOKEN")]
Device = Annotated[str | None, typer.Option(help="A device, such as cpu or cuda.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
OpName = Annotated[str, typer.Argument(metavar="OP", help="An op's name.")]
