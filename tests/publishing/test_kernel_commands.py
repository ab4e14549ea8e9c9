"""`opyard push` and `opyard bench`."""

import json
import subprocess
import sys

import numpy as np
import pytest

import opyard
from support.native import DOUBLE, SMALL, c_kernel, new_op

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def yard(open_server):
    with opyard.connect(open_server.url) as client:
        yield client


def command(yard, *arguments):
    line = [sys.executable, "-m", "opyard", *map(str, arguments), "--url", yard.url]
    return subprocess.run(line, capture_output=True, text=True)


def test_a_pushed_kernel_is_named_for_its_file_and_timed_beside_the_expansion(yard, tmp_path):
    op, file = new_op(yard), tmp_path / "twice.c"
    file.write_bytes(b"\xef\xbb\xbf// caf\xe9\r\n" + c_kernel(DOUBLE).encode())
    assert "is version 1" in command(yard, "push", file, "--op", op, "--when", SMALL).stdout

    def timed(spec):
        timings = json.loads(command(yard, "bench", op, spec, "--json").stdout)["timings"]
        assert all(each["seconds"] > 0 for each in timings)
        return {each["kernel"] for each in timings}

    assert timed("float32[4,8]") == {"twice", "expansion"}
    assert timed("float32[40,8]") == {"expansion"}


def test_a_rejection_is_an_error_with_no_traceback(yard, tmp_path):
    (file := tmp_path / "bad.c").write_bytes(b"#include <opyard.h>\r\n\r\nint broken = ;\r\n")
    done = command(yard, "push", file, "--op", new_op(yard), "--when", SMALL)
    assert done.returncode == 1
    assert done.stderr.startswith(f"error: The kernel does not compile:\n{file}:3:")


def test_cases_come_from_npz_files(yard, tmp_path):
    op, x = new_op(yard, None, signature="(n)->(n)"), np.arange(5, dtype=np.float32)
    (file := tmp_path / "twice.c").write_text(c_kernel(DOUBLE))
    np.savez(case := tmp_path / "case.npz", x=x, out=2 * x)
    done = command(yard, "push", file, "--op", op, "--when", SMALL, "--case", case, "--json")
    assert json.loads(done.stdout)["baseline"] is None
    assert yard.ops[op](x + 1).tolist() == [2, 4, 6, 8, 10]
