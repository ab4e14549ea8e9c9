"""Any tensor survives each codec, however its bytes are cut on the way."""

import itertools
import math
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opyard._core.dtypes import NAMES, as_dtype, kind_of
from opyard._core.errors import LimitExceeded
from opyard._core.wire import frames
from opyard._core.wire.channel import Channel
from opyard._core.wire.chunked import Assembler, chunks
from opyard._core.wire.tensors import decode_tensor, from_numbers
from opyard._core.wire.unpacking import unpack
from opyard_service.api.formats.documents import encode_json, encode_msgpack
from opyard_service.api.formats.json_parsing import decode_json

SPECIALS = [math.nan, math.inf, -math.inf, -0.0]
VIEWS = [
    lambda x: x,
    lambda x: x.T,
    lambda x: x[::2] if x.ndim else x,
    lambda x: x[..., ::-1] if x.ndim else x,
    lambda x: np.broadcast_to(x, (2, *x.shape)),
]

each_dtype = pytest.mark.parametrize("dtype", NAMES)
layouts = st.tuples(
    st.lists(st.integers(0, 4), max_size=3), st.sampled_from(VIEWS), st.integers(0, 2**32)
)


def made(dtype, shape, view, seed):
    """Random bits, so that every value of the dtype can come."""
    dtype, random, size = as_dtype(dtype), np.random.default_rng(seed), math.prod(shape)
    array = random.integers(0, 2 if dtype.kind == "b" else 256, size * dtype.itemsize, "uint8")
    array = array.view(dtype)
    if kind_of(dtype) in "fc":
        array[::3] = random.choice(SPECIALS, len(array[::3]))
    return view(array.reshape(shape))


def assert_same_bits(found, sent):
    assert (found.dtype, found.shape) == (sent.dtype, sent.shape)
    assert found.tobytes() == sent.tobytes()
    assert found.flags.writeable
    assert found.flags.c_contiguous


def described(array):
    return {"dtype": array.dtype.name, "shape": array.shape, "data": array}


@each_dtype
@settings(max_examples=30)
@given(st.lists(layouts, max_size=3), st.lists(st.integers(1, 70), min_size=1, max_size=4))
def test_frames_in_chunks_of_any_size(dtype, layouts, sizes):
    arrays = [made(dtype, *each) for each in layouts]
    buffers, total = frames.encode({"args": arrays, "other": [1, "a"]})
    data, assembler = b"".join(buffers), Assembler(np.empty)
    assert len(data) == total
    sizes = itertools.cycle(sizes)
    while data:
        size = next(sizes)
        assembler.feed(data[:size])
        assembler.feed(b"")
        data = data[size:]
    message = assembler.finish()
    assert message["other"] == [1, "a"]
    for found, sent in zip(message["args"], arrays, strict=True):
        assert_same_bits(found, sent)


@each_dtype
@settings(max_examples=30)
@given(layouts)
def test_msgpack(dtype, layout):
    array = made(dtype, *layout)
    body = b"".join(chunks(encode_msgpack(described(array))))
    assert_same_bits(decode_tensor(unpack(body), np.empty), array)


@each_dtype
@settings(max_examples=30)
@given(layouts)
def test_json(dtype, layout):
    array = made(dtype, *layout)
    found = decode_tensor(decode_json(b"".join(encode_json(described(array)))), np.empty)
    assert (found.dtype, found.shape) == (array.dtype, array.shape)
    # JSON has one NaN, so this compares text, which still tells 0.0 from -0.0.
    assert repr(found.tolist()) == repr(array.tolist())


@pytest.mark.parametrize(
    "data",
    [3, 2.5, True, [], [[], []], [True, 2], [[1, 2.5]], [1j, 2], [2**63, -1], ((1, 2), [3, 4])],
    ids=repr,
)
def test_bare_numbers_are_read_as_numpy_reads_them(data):
    assert_same_bits(from_numbers(data), np.array(data))


@pytest.fixture
def channels():
    """With small socket buffers, so that sends and receives move only part of their data."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
        ends = Channel(near), Channel(listener.accept()[0])
    yield ends
    for end in ends:
        end.close()


def test_a_channel_carries_messages_of_any_size_back_to_back(channels):
    sender, receiver = channels
    messages = [
        [made(dtype, [length], VIEWS[0], length) for dtype in NAMES]
        for length in (0, 1, 2047, 2048, 2049, 100_003)
    ]
    messages.append([made("int16", [n % 400], VIEWS[3], n) for n in range(3000)])
    for end in channels:
        end.set_deadline(time.monotonic() + 60)  # which also makes sendmsg return early
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(lambda: [sender.send(*frames.encode(each)) for each in messages])
        for arrays in messages:
            for found, sent in zip(receiver.receive(np.empty)[0], arrays, strict=True):
                assert_same_bits(found, sent)
        sending.result()


def test_a_channel_notices_a_peer_that_left_without_taking_its_data(channels):
    sender, receiver = channels
    sender.send(*frames.encode(1))
    assert not receiver.peer_left()
    assert receiver.receive(np.empty)[0] == 1
    sender.send([b"OPY"], 3)
    sender.close()
    with pytest.raises(ConnectionError):
        receiver.receive(np.empty)
    assert receiver.peer_left()


def test_a_bool_in_a_frame_is_zero_or_one():
    assembler = Assembler(np.empty)
    assembler.feed(b"".join(frames.encode(np.array([0, 2, 255], "uint8").view(bool))[0]))
    assert assembler.finish().tobytes() == b"\0\1\1"


def test_msgpack_refuses_a_tensor_that_no_bin_holds():
    with pytest.raises(LimitExceeded, match=frames.MEDIA_TYPE):
        encode_msgpack(np.broadcast_to(np.int8(0), (2**32,)))
