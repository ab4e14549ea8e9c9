"""A server stays within --memory-limit, by the system's count, and answers /healthz meanwhile."""

import base64
import gzip
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import msgpack
import numpy as np
import onnx
import psutil
import pytest

import opyard
from opyard._core.wire import frames
from support.kernel_memory import peak_during, resident_bytes
from support.large_calls import definite
from support.servers import ServerProcess
from support.waiting import eventually

MIB = 2**20
LIMIT = 256 * MIB
MSGPACK = {"Content-Type": "application/msgpack"}
SUM, INFER = "/v1/ops/sum/run", "/v2/models/sum/infer"
heavy = pytest.mark.heavy


class Watched:
    def __init__(self, server, yard, rest):
        self.pid, self.url, self.yard, self.rest = server.process.pid, server.url, yard, rest
        self.idle = resident_bytes(self.pid)

    def within_limit(self, action):
        """What it returns. Afterwards, all its memory is counted as free again."""
        results = []
        peak = peak_during(self.pid, lambda: results.append(action()))
        assert peak - self.idle <= 1.25 * LIMIT
        eventually(lambda: self.used() == 0)
        return results[0]

    def used(self):
        (line,) = (x for x in self.rest.get("/metrics").text.split("\n") if x.startswith(_USED))
        return float(line.split()[-1])

    def refuses(self, call):
        def action():
            with pytest.raises(opyard.LimitExceeded, match="memory"):
                call()

        self.within_limit(action)

    def post(self, path, body, headers=None, method="POST"):
        return self.within_limit(
            lambda: self.rest.request(method, path, content=body, headers=headers)
        )


_USED = 'opyard_memory_bytes{device="cpu"}'


def watching(data_dir, *flags):
    with (
        ServerProcess(data_dir, "--threads", 2, *flags) as server,
        opyard.connect(server.url) as yard,
        httpx.Client(base_url=server.url, timeout=600, trust_env=False) as rest,
    ):
        yield Watched(server, yard, rest)


@pytest.fixture(scope="module")
def small(data_dir):
    yield from watching(data_dir, "--memory-limit", LIMIT)


@pytest.fixture(scope="module")
def roomy(data_dir):
    yield from watching(data_dir)


def noise(shape, dtype):
    return np.random.default_rng(0).integers(0, 200, shape, np.uint8).astype(dtype)


def listed(item, nbytes):
    """The count, and the JSON."""
    count = nbytes // (len(item) + 1)
    return count, b"[" + (item + b",") * (count - 1) + item + b"]"


def call_with(data):
    return b'{"args": [{"dtype": "float32", "data": %b}]}' % data


def inference_with(count, data):
    tensor = b'{"name": "x", "datatype": "FP32", "shape": [%d], "data": %b}' % (count, data)
    return b'{"inputs": [%b]}' % tensor


def assert_refused(reply):
    assert reply.status_code == 413, reply.text[:300]
    assert "memory" in reply.text


def test_a_transform_of_an_awkward_length_is_refused_by_its_estimate(small):
    small.refuses(lambda: small.yard.ops.rfft(np.ones(9_999_991, "float32")))
    with pytest.raises(opyard.LimitExceeded, match=r"working memory of fft.*--memory-limit"):
        small.yard.ops.fft(np.ones(3), n=9_999_991)


@pytest.mark.slow
def test_topk_of_sixty_million_bytes_is_done(small):
    x = np.zeros(60_000_000, "uint8")
    x[[5, 59_999_999, 30_000_000]] = 7, 9, 7
    values, indices = small.within_limit(lambda: small.yard.ops.topk(x, 4))
    assert (list(values), list(indices)) == ([9, 7, 7, 0], [59_999_999, 5, 30_000_000, 0])


@pytest.mark.slow
def test_114_mib_of_json_is_refused_by_its_estimate(small):
    assert_refused(small.post(SUM, call_with(listed(b"0.5", 114 * MIB)[1])))


@heavy
@pytest.mark.parametrize(
    ("name", "shape", "dtype", "attrs", "oracle"),
    [
        ("sort", 25_000_000, "float32", {}, np.sort),
        ("argsort", (1000, 20_000), "uint8", {}, lambda x: np.argsort(x, stable=True)),
        ("cumulative_sum", 25_000_000, "float32", {}, lambda x: np.cumsum(x, dtype=float)),
        ("rfft", (10_000, 1009), "float64", {}, np.fft.rfft),
        ("astype", 50_000_000, "float16", {"dtype": "uint8"}, lambda x: x),
        ("svdvals", (20_000, 32, 32), "float32", {}, np.linalg.svdvals),
    ],
)
def test_what_fits_in_pieces_is_done(small, name, shape, dtype, attrs, oracle):
    x, reference = noise(shape, dtype), small.yard.using(kernel="numpy")
    found = small.within_limit(lambda: reference.ops[name](x, **attrs))
    assert np.allclose(found, oracle(x), rtol=1e-6)


@heavy
@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("argsort", 20_000_000, "float32"),
        ("unique_all", 15_000_000, "float32"),
        ("inv", (4000, 4000), "float32"),
        ("svd", (2500, 2500), "float32"),
        ("eigh", (3000, 3000), "float64"),
        ("qr", (200_000, 100), "float32"),
    ],
)
def test_sorts_and_factorings_that_cannot_fit_are_refused(small, name, shape, dtype):
    x = noise(shape, dtype)
    small.refuses(lambda: small.yard.ops[name](x))


@heavy
@pytest.mark.parametrize("rank", [256, 200])
def test_the_svd_of_a_tall_table_needs_little_more_than_its_result(small, rank):
    x = noise((80_000, 256), "float32")
    x[:, rank:] = 0
    u, values, vh = small.within_limit(lambda: small.yard.ops.svd(x, full_matrices=False))
    assert np.allclose(u * values @ vh, x, atol=1e-2)
    assert np.allclose(u.T @ u, np.eye(256), atol=1e-4)


@heavy
def test_a_factoring_that_fits_is_done(small):
    x = definite((2000, 2000), "float64")
    assert np.allclose(small.within_limit(lambda: small.yard.ops.inv(x)) @ x[:, 0], np.eye(2000)[0])


@heavy
def test_resident_arrays_leave_less_room_however_small_they_are(small):
    def action():
        with opyard.connect(small.url) as yard:
            kept = [yard.put(np.ones(63 * 1024, "uint8")) for _ in range(2600)]
            with pytest.raises(opyard.LimitExceeded, match="memory"):
                yard.ops.sort(np.ones(110 * MIB, "uint8"))
            del kept
        eventually(lambda: not small.rest.get("/v1/tensors").json()["tensors"])
        assert small.yard.ops.sort(np.ones(110 * MIB, "uint8")).all()

    small.within_limit(action)


@heavy
@pytest.mark.parametrize("item", [b"0.5", b"0.123456789012345678", b"[1000]", b'"NaN"'])
def test_json_of_any_length_is_done_or_refused(small, item):
    statuses = []
    for mebibytes in (2, 7, 13, 50, 114):
        reply = small.post(SUM, call_with(listed(item, mebibytes * MIB)[1]))
        statuses.append(reply.status_code)
    assert statuses == sorted(statuses)
    assert set(statuses) == {200, 413}


def test_a_body_of_unknown_length_is_counted_as_it_comes(small):
    count, data = listed(b"0.5", MIB)
    body = call_with(data)
    reply = small.post(SUM, (body[at : at + 50_000] for at in range(0, len(body), 50_000)))
    assert reply.json()["outputs"][0]["data"] == [count / 2]
    assert_refused(small.post(SUM, (bytes(MIB) for _ in range(300)), MSGPACK))


@heavy
def test_kserves_json_is_counted_however_it_comes(small):
    for mebibytes, status in ((8, 200), (114, 413)):
        count, data = listed(b"0.5", mebibytes * MIB)
        body = inference_with(count, data)
        split = {"Inference-Header-Content-Length": str(len(body))}
        for headers in ({}, split):
            zipped = {**headers, "Content-Encoding": "gzip"}
            for reply in (
                small.post(INFER, body, headers),
                small.post(INFER, gzip.compress(body, 1), zipped),
            ):
                assert reply.status_code == status
                assert status == 413 or reply.json()["outputs"][0]["data"] == [count / 2]


@heavy
def test_msgpack_is_counted(small):
    def summing(data, **more):
        call = {"args": [{"dtype": "uint8", "data": data, **more}]}
        return small.post(SUM, msgpack.packb(call), MSGPACK)

    reply = summing(b"\x01" * (200 * MIB), shape=[200 * MIB])  # which could not be held twice
    assert msgpack.unpackb(reply.content)["outputs"][0]["data"] == (200 * MIB).to_bytes(8, "little")
    assert_refused(summing(bytes(300 * MIB), shape=[300 * MIB]))
    assert_refused(summing([[0.5] * 10**6] * 8))


@heavy
def test_a_frames_header_is_counted(small):
    call = {"args": [[["ab"] * 10**6] * 8]}
    body = b"".join(frames.encode(call)[0])
    assert_refused(small.post(SUM, body, {"Content-Type": frames.MEDIA_TYPE}))
    small.refuses(lambda: small.yard.ops.reshape(np.ones(1), [["ab"] * 10**6] * 8))


@heavy
def test_thousands_of_small_tensors_are_counted(small):
    small.refuses(lambda: small.yard.ops.concat([np.ones(60_000, "uint8")] * 4000))


@heavy
@pytest.mark.parametrize("args", [b"%b", b"[[1], %b]", b"[[1], [%b]]"])
def test_millions_of_arguments_are_refused_before_they_are_bound(small, args):
    reply = small.post(SUM, b'{"args": %b}' % (args % listed(b"1", 12 * MIB)[1]))
    assert (reply.status_code, "524,288 arguments" in reply.text) == (413, True)


@heavy
def test_a_million_bad_items_make_one_error(small):
    reply = small.post(SUM, b'{"free": %b}' % listed(b"1", 8 * MIB)[1])
    assert "free.0" in reply.json()["detail"]


@heavy
def test_a_long_json_reply_is_never_held_whole(small):
    def length_of_reply():
        call = {"args": [[20_000_000], 0.1, "float32"]}
        with small.rest.stream("POST", "/v1/ops/full/run", json=call) as reply:
            return sum(map(len, reply.iter_raw()))

    assert small.within_limit(length_of_reply) > 1.25 * LIMIT


@heavy
def test_an_onnx_file_is_counted(small):
    def pushing(mebibytes):
        w = onnx.numpy_helper.from_array(np.ones(mebibytes * MIB // 4, "float32"), "w")
        x, y = (onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["n"]) for n in "xy")
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node("Add", "xw", "y")], "g", [x], [y], [w]
        )
        model = base64.b64encode(onnx.helper.make_model(graph).SerializeToString()).decode()
        return small.post("/v1/models/a.big", json.dumps({"model": model}), method="PUT")

    assert pushing(30).status_code == 200
    assert {pushing(mebibytes).status_code for mebibytes in (55, 90)} == {413}


@heavy
@pytest.mark.parametrize(
    ("fields", "count"),
    [
        (onnx.GraphProto(initializer=[onnx.TensorProto(int64_data=[1] * 1000)]), 40_000),
        (onnx.GraphProto(initializer=[onnx.TensorProto(int32_data=[1] * 1000)]), 40_000),
        (onnx.GraphProto(node=[onnx.helper.make_node("Relu", "x", "y")]), 2_000_000),
    ],
    ids=["int64", "int32", "nodes"],
)
def test_an_onnx_file_is_counted_as_it_will_be_once_parsed(small, fields, count):
    model = onnx.helper.make_model(onnx.GraphProto.FromString(fields.SerializeToString() * count))
    body = msgpack.packb({"model": model.SerializeToString()})
    assert_refused(small.post("/v1/models/a.swollen", body, MSGPACK, method="PUT"))


@heavy
def test_many_requests_at_once_share_the_limit(small):
    body, x = call_with(listed(b"0.5", 10 * MIB)[1]), np.ones(1_000_003, "float32")

    def succeeds(turn):
        if turn % 2:
            status = httpx.post(small.url + SUM, content=body, timeout=600).status_code
            assert status in (200, 413)
            return status == 200
        try:
            return small.yard.ops.rfft(x)[0] == len(x)
        except opyard.LimitExceeded:
            return False

    with ThreadPoolExecutor(12) as threads:
        assert any(small.within_limit(lambda: list(threads.map(succeeds, range(24)))))


def longest_silence(watched, action):
    """The most seconds of processor time that the server spent while a health check waited."""
    server, longest = psutil.Process(watched.pid), 0.0
    with ThreadPoolExecutor(1) as thread, httpx.Client(base_url=watched.url, timeout=600) as rest:
        running = thread.submit(action)
        while not running.done():
            before = sum(server.cpu_times()[:2])
            assert rest.get("/healthz").status_code == 200
            longest = max(longest, sum(server.cpu_times()[:2]) - before)
            time.sleep(0.005)
    running.result()
    return longest


@heavy
@pytest.mark.parametrize("item", [b"0.5", b"1", b"[%b0.25]" % (b"0.25," * 15)])
def test_health_is_answered_during_114_mib_of_json(roomy, item):
    body = call_with(listed(item, 114 * MIB)[1])
    assert longest_silence(roomy, lambda: roomy.rest.post(SUM, content=body).raise_for_status()) < 1


@heavy
@pytest.mark.parametrize(
    "call",
    [
        lambda ops: ops.topk(noise(60_000_000, "uint8"), 5),
        lambda ops: ops.cumulative_sum(noise(150_000_000, "uint8"), dtype="float32"),
        lambda ops: ops.erfc(noise(20_000_000, "float64")),
        lambda ops: ops.matmul(noise((20, 4_000_000), "int32"), noise((4_000_000, 20), "int32")),
        lambda ops: ops.slogdet(noise((6000, 6000), "float32")),
        lambda ops: ops.qr(noise((400_000, 100), "float32")),
        lambda ops: ops.svdvals(noise((400_000, 100), "float32")),
    ],
    ids=["topk", "cumulative_sum", "erfc", "matmul", "slogdet", "qr", "svdvals"],
)
def test_health_is_answered_during_a_long_kernel(roomy, call):
    assert longest_silence(roomy, lambda: call(roomy.yard.using(kernel="numpy").ops)) < 1
