"""The README and the docs are true: their examples run, and their lists are whole."""

import contextlib
import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.ops_ways import OPS
from support.servers import ServerProcess

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TOKEN = "open-sesame"
SEPARATOR = "--- next command ---"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def pages_with(language, *marks):
    """The README's own examples get no marks."""
    pages = [page for page in PAGES if blocks(page, language)]
    assert pages
    cases = [pytest.param(x, id=x.name, marks=() if x.parent == ROOT else marks) for x in pages]
    return pytest.mark.parametrize("page", cases)


@contextlib.contextmanager
def shell_with_a_server(data_dir, **variables):
    """The examples register an op, so they get a server of their own."""
    with ServerProcess(data_dir, "--allow-native-kernels", env=variables) as server:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        yield {**os.environ, **variables, "OPYARD_URL": server.url, "PATH": path, "no_proxy": "*"}


@pytest.fixture(scope="module")
def tokenless(data_dir):
    with shell_with_a_server(data_dir) as environment:
        yield environment


@pytest.fixture
def environment(page, data_dir, tokenless):
    """A page that makes tokens would close the shared server to the other pages."""
    if "opyard token create" not in "".join(blocks(page, "console")):
        yield tokenless
        return
    with shell_with_a_server(data_dir, OPYARD_ADMIN_TOKEN=TOKEN, OPYARD_TOKEN=TOKEN) as own:
        yield own


@pages_with("python", pytest.mark.heavy)
def test_python_examples_run(page, environment, tmp_path):
    script = "\n".join(blocks(page, "python"))
    command = [sys.executable, "-W", "error", "-c", script]
    subprocess.run(command, env=environment, cwd=tmp_path, check=True)


@pages_with("console", pytest.mark.heavy)
def test_commands_print_what_is_shown(page, environment, tmp_path):
    """A block whose first line is a comment with a file's name is there as that file."""
    for block in blocks(page, "(?:c|python)"):
        if named := re.match(r"(?://|#) (\w+\.(?:c|py))\n", block):
            (tmp_path / named[1]).write_text(block)
    session = "".join(blocks(page, "console")).replace("localhost:8470", environment["OPYARD_URL"])
    shown = [each.partition("\n") for each in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]]
    script = f"\necho '{SEPARATOR}'\n".join(command for command, _, _ in shown)
    printed = subprocess.check_output(
        ["bash", "-e", "-c", script], env=environment, cwd=tmp_path, text=True
    )
    checker = doctest.OutputChecker()
    for (command, _, expected), actual in zip(shown, printed.split(SEPARATOR), strict=True):
        matches = checker.check_output(expected.strip(), actual.strip(), doctest.ELLIPSIS)
        assert matches, f"{command}\nprinted\n{actual}"


@pages_with("py")
def test_quoted_source_is_in_the_project(page):
    paths = [*(ROOT / "service").rglob("*.py"), *(ROOT / "examples").glob("*.py")]
    source = "\n".join(path.read_text() for path in paths)
    for block in blocks(page, "py"):
        assert all(part in source for part in re.split(r"(?m)^ +\.\.\.\n", block))


def test_the_table_of_ops_is_the_catalog(yard):
    page = (ROOT / "docs/reference/ops.md").read_text()
    table = page.partition("## Dtypes")[0].partition("| --- |")[2]
    listed = set(re.findall(r"`(\w+)`", table))
    ops = {name for name in yard.ops if "." not in name}
    elementwise = {name for name, op in OPS.items() if op.infer.__module__.endswith(".elementwise")}
    assert ops - elementwise <= listed <= ops


def test_the_table_of_settings_has_every_flag_and_variable():
    usage = subprocess.check_output(
        [sys.executable, "-m", "opyard", "serve", "--help"],
        env={**os.environ, "COLUMNS": "300"},
        text=True,
    )
    settings = set(re.findall(r"--[a-z][a-z-]+|OPYARD_[A-Z_]+", usage)) - {"--help"}
    assert "--port" in settings
    page = (ROOT / "docs/reference/settings.md").read_text()
    assert [each for each in settings if f"`{each}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)$", linked.read_text(), re.MULTILINE)
            assert anchor in [anchor_of(heading) for heading in headings]
