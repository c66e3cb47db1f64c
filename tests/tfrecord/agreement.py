"""Compares the C codec with the portable one. The codec tests and the fuzzer share this."""

import random

import numpy as np

from shardstream.native import portable
from shardstream.native.codec import Fault, Kind, Section, Slot
from shardstream.native.kernels import plain_to_strings
from tests.tfrecord import wire

_RANGES = (
    [(8, -(2**63), 2**63 - 1)] * 5 + [(4, -(2**31), 2**31 - 1)] * 3 + [(4, 0, 2**32 - 1), (2, 0, 65535), (1, 0, 1)]
)


def snug(data):
    """A copy with nothing after its last byte, where a sanitizer can see a read past the end."""
    return np.frombuffer(data, np.uint8).copy()


def places_of(payloads):
    return np.cumsum([0] + [len(payload) + 16 for payload in payloads])[:-1]


def random_slots(rng: random.Random, fixed):
    slots = [Slot(b"", Section.WHOLE_RECORD, Kind.BYTES)]
    for section in (Section.CONTEXT, Section.SEQUENCE):
        for key, kind in rng.sample(list(wire.KEYS.items()), rng.choice([1, 2, len(wire.KEYS)])):
            if kind == Kind.BYTES:
                kind = rng.choice([Kind.BYTES, Kind.BYTES, Kind.BYTES, Kind.RAW, Kind.NONE])
            sizes = rng.choice(_RANGES) if kind == Kind.INTS else (4 if kind == Kind.FLOATS else 1, 0, 0)
            dense = fixed and section == Section.CONTEXT and kind in (Kind.INTS, Kind.FLOATS, Kind.RAW)
            width = rng.choice([1] * 12 + [0, 2, 40, 150]) if dense else -1
            slots.append(Slot(key.encode(), section, kind, *sizes, width))
    return tuple(slots)


def strings(values):
    return plain_to_strings(values[0], np.frombuffer(values[1], np.int64).reshape(-1, 2), False)


def decoded(codec, slots, data, places, strict=False):
    outputs = tuple(None if s.width < 0 else np.zeros(len(places) * s.width * s.item_size, np.uint8) for s in slots)
    fault, row, number, results = codec.decode(slots, outputs, (data,), places, strict)
    if fault:
        return fault, row, number
    found = []
    for slot, output, result in zip(slots, outputs, results, strict=True):
        counts, steps, values = result or (None, None, None if output is None else output.tobytes())
        if slot.kind == Kind.FLOATS:  # protobuf hands floats over as doubles, which quiets a signalling NaN
            values = ["nan" if value != value else value for value in np.frombuffer(values, np.float32).tolist()]
        if slot.kind == Kind.BYTES:
            values = strings(values)
        found.append((counts, steps, values))
    return Fault.FINE, found


def surveyed(codec, data, places):
    fault, row, features = codec.survey(data, places)
    try:
        for _, key, _ in features:
            key.decode()
    except UnicodeDecodeError:  # the C codec leaves this to its caller
        return Fault.MALFORMED, len(places) - 1, []
    return fault, row, sorted((section, key, tuple(usage)) for section, key, usage in features)


def compare(native, rng: random.Random, payloads, fixed):
    """Returns the survey's fault and the decoder's. Only the last of `payloads` may be damaged."""
    data, places = snug(wire.frames(payloads)[:-4]), places_of(payloads)
    slots, strict = random_slots(rng, fixed), rng.random() < 0.1
    survey, ours = surveyed(native, data, places), decoded(native, slots, data, places, strict)
    oracle = surveyed(portable, data, places)
    if oracle[0] and not survey[0]:  # the text of a key that a later one in its entry replaces is never looked at
        assert _has_two_keys_in_an_entry(payloads[-1]), payloads[-1]
        return oracle[0], ours[0]
    if survey[0] and not oracle[0]:  # protobuf forgets the foreign fields of a value that a later one replaces
        assert _replaces_a_value(payloads[-1]), payloads[-1]
        return survey[0], ours[0]
    assert survey == oracle, payloads[-1]
    if not survey[0]:  # decoding passes over the features that it is not asked for, sound or not
        assert ours == decoded(portable, slots, data, places, strict), (slots, payloads)
    return survey[0], ours[0]


def _has_two_keys_in_an_entry(payload):
    entries = [entry for _, features in _fields(payload) for _, entry in _fields(features)]
    return any([number for number, _ in _fields(entry)].count(1) > 1 for entry in entries)


def _replaces_a_value(payload):
    """Whether a key comes twice, or a Feature has lists of two kinds."""
    entries = [(section, _fields(entry)) for section, body in _fields(payload) for _, entry in _fields(body)]
    if len({(section, dict(entry).get(1, b"")) for section, entry in entries}) < len(entries):
        return True
    features = []
    for section, entry in entries:
        value = b"".join(body for number, body in entry if number == 2)
        features += [value] if section == Section.CONTEXT else [step for _, step in _fields(value)]
    return any(len({kind for kind, _ in _fields(feature)}) > 1 for feature in features)


def _fields(message):
    data = iter(message)

    def number(byte):
        return byte if byte < 0x80 else byte - 0x80 + (number(next(data)) << 7)

    return [(number(tag) >> 3, bytes(next(data) for _ in range(number(next(data))))) for tag in data]
