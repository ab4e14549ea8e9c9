"""The command line's root. Other packages add commands through `opyard.commands` entry points."""

import sys
from importlib.metadata import entry_points
from typing import Annotated

import typer

from opyard._cli import bench, calls, catalog, demo, doctor, moving, push, tokens
from opyard._core.errors import Error
from opyard._core.version import __version__


def _print_version(asked: bool) -> None:
    if asked:
        print(f"opyard {__version__}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Serve array programs, and call them."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_root, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )
    for entry in entry_points(group="opyard.commands"):
        app.command(entry.name)(entry.load())
    for command in (demo.demo, doctor.doctor, catalog.ops, catalog.show, push.push, moving.export):
        app.command()(command)
    app.command("import")(moving.import_)
    app.add_typer(tokens.app, name="token")
    for call in (calls.explain, calls.run, bench.bench):
        # So that a negative number is an argument, and not an option.
        app.command(context_settings={"ignore_unknown_options": True})(call)
    return app


def main() -> None:
    try:
        build_app()(prog_name="opyard")
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")
