"""Writes and stored arrays that meet other callers."""

import threading
import uuid

import numpy as np
import pytest

import opyard
from opyard_service.publishing import kernel_loader, ops
from opyard_service.publishing.catalog import Catalog
from support.native import DOUBLE, SMALL, c_kernel, new_op, ran
from support.servers import server_thread
from support.stores import X, command, serving
from support.waiting import eventually

MEGABYTE = np.ones(2**18, np.float32)


def test_idle_stored_arrays_and_weights_give_up_their_room(data_dir, sqlite):
    with serving(data_dir, sqlite, resident_quota=int(2.5 * MEGABYTE.nbytes)) as yard:
        for number in range(3):
            yard.put(MEGABYTE * number, name=f"team.array{number}").free()
            yard.register_op(f"team.op{number}", lambda x, w=MEGABYTE + number: x + w)
            assert yard.ops[f"team.op{number}"](1)[0] == number + 2
        held = [yard.put(MEGABYTE), yard.get("team.array2")]
        with pytest.raises(opyard.LimitExceeded, match="quota"):
            yard.put(MEGABYTE)
        assert [each.numpy()[0] for each in held] == [1, 2]


def test_a_token_can_be_revoked_while_its_op_is_checked_and_then_writes_nothing(
    data_dir, sqlite, monkeypatch
):
    with serving(data_dir, sqlite, token="open-sesame") as admin:
        where = ("--url", admin.url, "--token", "open-sesame")
        token = command("token", "create", "ann", "--scope", "write", *where).split()[0]
        done, register, check = threading.Event(), ops.register_op, ops.check_op

        def check_slowly(*arguments):
            command("token", "revoke", "ann", *where)
            check(*arguments)

        def register_and_tell(*arguments, **options):
            try:
                register(*arguments, **options)
            finally:
                done.set()

        monkeypatch.setattr(ops, "check_op", check_slowly)
        monkeypatch.setattr(ops, "register_op", register_and_tell)
        with opyard.connect(admin.url, token) as ann, pytest.raises(opyard.Unauthorized):
            ann.register_op("team.late", lambda x: x + 1)
        assert done.wait(30)
        assert "team.late" not in admin.ops


def test_an_import_does_not_roll_an_op_back(data_dir, sqlite, tmp_path):
    with serving(data_dir, sqlite) as yard:
        yard.register_op("team.step", lambda x: x + 1)
        command("export", tmp_path / "old.zip", "--url", yard.url)
        yard.register_op("team.step", lambda x: x + 2, replace=True)
        yard.remove_op("team.step@1")
        command("import", tmp_path / "old.zip", "--url", yard.url)
        assert (yard.ops["team.step"](0), yard.ops["team.step@1"](0)) == (2, 1)


def test_no_text_of_a_caller_passes_for_a_pending_kernel(yard):
    with pytest.raises(opyard.NoKernel):
        yard.using(device="It is being verified on this machine.", timeout=5).ops.exp(X)


@pytest.mark.heavy
def test_a_rollback_that_cannot_be_read_back_is_not_sent_again(data_dir, sqlite, monkeypatch):
    def fail(_):
        raise opyard.Unavailable("The store is away.")

    with server_thread(data_dir, database=sqlite) as (url, _), opyard.connect(url) as yard:
        for factor in (1, 2, 3):
            yard.register_op("team.scale", lambda x, *, by=factor: x * by, replace=True)
        with monkeypatch.context() as patch:
            patch.setattr(Catalog, "refresh", fail)
            with pytest.raises(opyard.Unavailable, match="The write was made"):
                yard.rollback("team.scale")
    with serving(data_dir, sqlite) as yard:
        assert yard.ops["team.scale"](1) == 2


@pytest.mark.heavy
def test_a_verification_that_meets_a_full_queue_is_tried_again(data_dir, sqlite, monkeypatch):
    def refuse_once(*arguments):
        if refusals:
            raise refusals.pop()
        return verify(*arguments)

    source = c_kernel(DOUBLE, before=f"// {uuid.uuid4()}")  # which has no verdict on disk
    with serving(data_dir, sqlite, allow_native_kernels=True, threads=1) as yard:
        op = new_op(yard)
        yard.register_kernel(op, "mine", source, when=f"{SMALL} and ndim == 2", priority=10)
    verify, refusals = (
        kernel_loader.verify,
        [opyard.LimitExceeded("The queue is full.", status=429)],
    )
    monkeypatch.setattr(kernel_loader, "verify", refuse_once)
    monkeypatch.setattr(kernel_loader, "_RETRY_SECONDS", 0.1)
    # With other threads, it is another machine to a kernel.
    with serving(data_dir, sqlite, allow_native_kernels=True, threads=2) as yard:
        eventually(lambda: ran(yard, op, X) == "mine@1")
    assert not refusals
