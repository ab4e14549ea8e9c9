"""The server runs nothing from a `kernels/` that another user could have written to."""

import hashlib
import os
import shutil
import stat
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opyard
from opyard_service.cli import checkup
from opyard_service.devices.compiling.cache import DiskCache
from support.servers import server_thread

X = np.arange(2**16, dtype="float32")
ANOTHER_USER = 54321
LEAVES_A_MARK = """
#include <stdio.h>
__attribute__((constructor)) static void mark(void) { fclose(fopen(MARK, "w")); }
"""
LOADS_THE_LAUNCHER = """
import pathlib, sys
from opyard_service.devices.compiling.cache import DiskCache
from opyard_service.devices.cpu.thread_pool import ThreadPool, Toolchain

ThreadPool(Toolchain("cc", DiskCache(pathlib.Path(sys.argv[1])), jobs=1), 1, 1)
"""

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give a file away.")


def call(url):
    with opyard.connect(url) as yard, yard.profile() as steps:
        assert_array_equal(yard.jit(lambda x: x * 2 + 1)(X), X * 2 + 1)
    assert len(steps) == 1


def serve_and_call(kernels):
    with server_thread(kernels.parent) as (url, _):
        call(url)


@pytest.fixture(scope="module")
def genuine(tmp_path_factory):
    kernels = tmp_path_factory.mktemp("genuine") / "kernels"
    serve_and_call(kernels)
    return kernels


@pytest.fixture
def mark(tmp_path):
    return tmp_path / "it ran"


@pytest.fixture
def planted(genuine, mark, tmp_path):
    """A private folder, where each kernel's name holds a library that makes `mark` as it loads."""
    library = tmp_path / "planted.so"
    command = ["cc", "-shared", "-fPIC", f'-DMARK="{mark}"', "-o", library, "-x", "c", "-"]
    subprocess.run(command, input=LEAVES_A_MARK, text=True, check=True)
    content, kernels = library.read_bytes(), tmp_path / "data/kernels"
    kernels.mkdir(0o755, parents=True)
    for path in (kernels / each.name for each in genuine.iterdir()):
        path.touch(0o644)
        path.write_bytes(content + hashlib.sha256(content).digest())
    return kernels


def assert_is_refused_untouched(kernels, cause):
    before = kernels.stat().st_mode, sorted(kernels.iterdir())
    with pytest.raises(opyard.Unavailable, match=f"{cause}.*Move it away"):
        serve_and_call(kernels)
    assert [each.verdict for each in checkup.check_kernels(kernels)] == ["failed"]
    assert (kernels.stat().st_mode, sorted(kernels.iterdir())) == before


def test_what_is_planted_would_run_from_a_private_folder(planted, mark):
    subprocess.run([sys.executable, "-c", LOADS_THE_LAUNCHER, planted], capture_output=True)
    assert mark.exists()


def test_an_open_folder_is_closed_and_emptied(planted, mark, caplog):
    planted.chmod(0o777)
    assert [each.verdict for each in checkup.check_kernels(planted)] == ["warning"]
    serve_and_call(planted)
    assert (stat.S_IMODE(planted.stat().st_mode), mark.exists()) == (0o700, False)
    assert "closed and emptied" in caplog.text


@pytest.mark.parametrize("mode", [0o770, 0o757, 0o1777, 0o2775], ids=oct)
def test_a_group_or_a_sticky_bit_is_no_protection(planted, mode):
    planted.chmod(mode)
    DiskCache(planted)
    assert (planted.stat().st_mode & 0o777, list(planted.iterdir())) == (0o700, [])


def test_a_folder_that_is_swapped_in_after_the_start_is_not_trusted(genuine, planted, mark):
    elsewhere = planted.rename(planted.with_name("elsewhere"))
    shutil.copytree(genuine, planted)
    with server_thread(planted.parent) as (url, _):
        elsewhere.chmod(0o777)
        planted.rename(planted.with_name("moved"))
        planted.symlink_to(elsewhere)
        call(url)
    assert not mark.exists()


def linked(path):
    path.symlink_to(path.rename(path.parent.parent / path.name))


@pytest.mark.parametrize(
    "expose",
    [
        pytest.param(lambda path: path.chmod(0o664), id="writable"),
        pytest.param(linked, id="a link"),
        pytest.param(lambda path: os.chown(path, ANOTHER_USER, -1), id="theirs", marks=as_root),
    ],
)
def test_a_file_that_others_may_change_is_not_read_and_is_replaced(planted, expose):
    cache, path = DiskCache(planted), next(planted.iterdir())
    assert cache.read(path)
    expose(path)
    assert cache.read(path) is None
    assert cache.write(path, b"ours") and cache.read(path) == b"ours"


def test_what_is_written_is_read_back_under_any_umask(tmp_path):
    cache, before = DiskCache(tmp_path / "kernels"), os.umask(0)
    try:
        assert cache.write(path := cache.path("source", ".so"), b"ours")
    finally:
        os.umask(before)
    assert cache.read(path) == b"ours"


@as_root
def test_another_users_folder_is_refused(planted):
    os.chown(planted, ANOTHER_USER, -1)
    assert_is_refused_untouched(planted, "belongs to another user")


def test_an_open_folder_with_other_files_is_refused(planted):
    planted.chmod(0o775)
    (planted / "softmax.c").write_text("Somebody's only copy.")
    assert_is_refused_untouched(planted, "'softmax.c' in it is no kernel")


def test_a_link_is_followed_only_to_a_private_folder(planted):
    target = planted.rename(planted.with_name("target"))
    planted.symlink_to(target)
    assert DiskCache(planted).read(next(planted.iterdir()))
    target.chmod(0o777)
    assert_is_refused_untouched(planted, "links to a folder that other users may write to")
