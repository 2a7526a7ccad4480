"""The event files of `run`, read by the definitions of TFRecord and of Protocol Buffers."""

import struct

import pytest


def masked_crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def fields(message):
    stream = iter(message)

    def varint(byte):
        return byte if byte < 128 else byte - 128 + 128 * varint(next(stream))

    for tag in stream:
        if tag & 7 == 0:
            yield tag >> 3, varint(next(stream))
        else:
            length = {1: 8, 5: 4}.get(tag & 7) or varint(next(stream))
            yield tag >> 3, bytes(next(stream) for _ in range(length))


def events(path):
    data = path.read_bytes()
    while data:
        (length,) = struct.unpack_from("<Q", data)
        event = data[12 : 12 + length]
        assert (data[8:12], data[12 + length : 16 + length]) == (masked_crc32c(data[:8]), masked_crc32c(event))
        yield dict(fields(event))
        data = data[16 + length :]


def series(events, tag):
    values = ((event[2], dict(fields(value))) for event in events for _, value in fields(event.get(5, b"")))
    return {step: struct.unpack("<f", value[2])[0] for step, value in values if value[1].decode() == tag}


def test_scalars_through_a_resumed_run(convnet, convnet_plan, pictures, tmp_path):
    data = convnet.write(pictures)
    options = {
        "out": tmp_path / "out",
        "resume": True,
        "eval_plan": convnet.compile(eval=True),
        "eval_data": data,
        "eval_every": 100,
    }
    for steps in 130, 140:
        results = convnet.run(convnet_plan, data, steps=steps, **options)
    first, second = (
        list(events(path)) for path in sorted((tmp_path / "out" / "tensorboard").glob("events.out.tfevents.*"))
    )
    assert first[0][3] == second[0][3] == b"brain.Event:2"
    assert (second[1][2], dict(fields(second[1][7]))) == (131, {1: 1})
    assert series(first + second, "train/loss") == pytest.approx(dict(enumerate(results.losses, 1)))
    assert list(series(first + second, "eval/loss")) == [100, 130, 140]
