"""Spells TFRecord frames and protobuf byte by byte, with none of the code under test, in all the ways they allow."""

import random
import struct

import crc32c

BYTES, FLOATS, INTS = 1, 2, 3


def masked(data):
    crc = crc32c.crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def header(size):
    return (length := struct.pack("<Q", size)) + masked(length)


def frames(payloads):
    return b"".join(header(len(payload)) + payload + masked(payload) for payload in payloads)


def unframe(data):
    payloads, at = [], 0
    while at < len(data):
        (size,) = struct.unpack_from("<Q", data, at)
        payloads.append(data[at + 12 : at + 12 + size])
        at += size + 16
    return payloads


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def field(number, body):
    return varint(number << 3 | 2) + varint(len(body)) + body


def ints(*values, packed=True):
    body = field(1, b"".join(map(varint, values))) if packed else b"".join(b"\x08" + varint(v) for v in values)
    return field(INTS, body)


def floats(*values, packed=True):
    words = [struct.pack("<f", value) for value in values]
    return field(FLOATS, field(1, b"".join(words)) if packed else b"".join(b"\x0d" + word for word in words))


def strings(*values):
    return field(BYTES, b"".join(field(1, value) for value in values))


def entry(key, value):
    return field(1, field(1, key.encode()) + field(2, value))


def example(features, **lists):
    """`features` is a dict or a list of pairs. `lists` are feature lists, which make it a SequenceExample."""
    pairs = features.items() if isinstance(features, dict) else features
    sequences = b"".join(entry(key, b"".join(field(1, step) for step in steps)) for key, steps in lists.items())
    return field(1, b"".join(entry(*pair) for pair in pairs)) + (field(2, sequences) if lists else b"")


KEYS = {"": INTS, "a": INTS, "abc": FLOATS, "label": INTS, "tokens/ids": INTS, "é": BYTES, "k" * 140: BYTES}


def random_feature(rng: random.Random, kind, count=None):
    count = rng.choice([0, 1, 1, 2, 5, 40, 150, 700]) if count is None else count
    if kind == BYTES:
        pool = [b"", b"x\0", "é".encode(), b"\xff", rng.randbytes(rng.randrange(200))]
        return strings(*rng.choices(pool, k=min(count, 5)))
    packed = rng.random() < 0.8
    if kind == FLOATS:
        return floats(*(rng.uniform(-9, 9) for _ in range(min(count, 40))), packed=packed)
    widths = rng.choice([[7], [7, 14, 16], [1, 15, 21, 28], [16] * 50 + [29, 64], range(1, 65)])
    return ints(*(rng.getrandbits(rng.choice(widths)) for _ in range(count)), packed=packed)


def random_example(rng: random.Random, *, regular=False):
    """A valid record. An irregular one may lack, repeat and reorder keys, and send its messages in parts."""
    if regular:
        return example({key: random_feature(rng, kind, 1) for key, kind in KEYS.items()})
    entries = []
    for key in rng.choices(list(KEYS), k=rng.randrange(10)):
        parts = [random_feature(rng, KEYS[key]) for _ in range(rng.choice([0, 1, 1, 1, 1, 2]))]
        if parts and rng.random() < 0.1:
            parts.insert(0, random_feature(rng, rng.randint(1, 3)))
        fields = [field(2, part) for part in parts] if rng.random() < 0.2 else [field(2, b"".join(parts))]
        fields.insert(0 if rng.random() < 0.8 else len(fields), field(1, key.encode()))
        entries.append(field(1, b"".join(fields)))
    cut = rng.randint(0, len(entries))
    parts = [entries] if rng.random() < 0.8 else [entries[:cut], entries[cut:]]
    record = b"".join(field(1, b"".join(part)) for part in parts)
    for key in rng.choices(["a", "abc", "é"], k=rng.choice([0, 0, 1, 3])):
        steps = [random_feature(rng, KEYS[key]) if rng.random() < 0.9 else b"" for _ in range(rng.randrange(4))]
        record += field(2, entry(key, b"".join(field(1, step) for step in steps)))
    return record


def mutate(rng: random.Random, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, way = rng.randrange(len(data) + 1), rng.randrange(6)
        if way == 0 and at < len(data):
            data[at] ^= 1 << rng.randrange(8)
        elif way == 1:
            data[at : at + 1] = bytes([rng.choice([0, 1, 8, 10, 13, 18, 26, 0x7F, 0x80, 0xFF])])
        elif way == 2 and at < len(data):
            data[at] = (data[at] + rng.choice([-1, 1])) % 256
        elif way == 3:
            del data[at : at + rng.choice([1, 2, 8, len(data)])]
        elif way == 4:
            data[at:at] = rng.choice([rng.randbytes(3), b"\xff" * 9, data[at : at + 20]])
        else:
            data[at : at + 4] = rng.choice([b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", bytes(4), rng.randbytes(4)])
    return bytes(data)
