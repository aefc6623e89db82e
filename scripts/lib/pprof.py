"""Writes CPU profiles in the pprof format, with the labels that fleetcap's sampler writes."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

PERIOD_NS = 10_000_000
START_MS = 1_767_225_600_000


class Sample(NamedTuple):
    stack: bytes
    """From `ProfileWriter.encode_stack`."""
    sample_count: int
    second: int
    process: tuple[str, int]
    thread: tuple[str, int]


@cache
def encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + encode_varint(value >> 7)


def encode_field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return encode_varint(number << 3) + encode_varint(value)
    return encode_varint(number << 3 | 2) + encode_varint(len(value)) + value


def encode_message(*values: int | bytes) -> bytes:
    """Encodes `values` as the fields 1, 2, and so on."""
    return b"".join(encode_field(number, value) for number, value in enumerate(values, 1))


class ProfileWriter:
    """Encodes any number of profiles, which share their strings and functions."""

    def __init__(self) -> None:
        self.strings = {"": 0}
        self.function_ids: dict[str, int] = {}
        self.function_table = bytearray()
        self.labels: dict[tuple[str, str | int], bytes] = {}

    def intern_string(self, text: str) -> int:
        return self.strings.setdefault(text, len(self.strings))

    def intern_function(self, name: str) -> int:
        """Returns the id of both the function and its location."""
        if name not in self.function_ids:
            function_id = self.function_ids[name] = len(self.function_ids) + 1
            self.function_table += encode_field(5, encode_message(function_id, self.intern_string(name)))
            self.function_table += encode_field(4, encode_message(function_id, 0, 0, encode_message(function_id)))
        return self.function_ids[name]

    def encode_stack(self, names: Sequence[str]) -> bytes:
        """`names` has the outermost function first."""
        return encode_field(1, b"".join(encode_varint(self.intern_function(name)) for name in reversed(names)))

    def encode_label(self, key: str, value: str | int) -> bytes:
        if (key, value) not in self.labels:
            fields = (0, value) if isinstance(value, int) else (self.intern_string(value),)
            self.labels[key, value] = encode_field(3, encode_message(self.intern_string(key), *fields))
        return self.labels[key, value]

    def encode_sample(self, sample: Sample) -> bytes:
        values = encode_field(2, encode_varint(sample.sample_count) + encode_varint(sample.sample_count * PERIOD_NS))
        label_values: list[str | int] = [*sample.process, *sample.thread, START_MS + sample.second * 1000]
        labels = map(self.encode_label, ["process", "pid", "thread", "tid", "time"], label_values)
        return encode_field(2, sample.stack + values + b"".join(labels))

    def encode_profile(self, samples: Iterable[Sample], seconds: int) -> bytes:
        count_type, time_type = (
            encode_message(self.intern_string(name), self.intern_string(unit))
            for name, unit in [("samples", "count"), ("cpu", "nanoseconds")]
        )
        parts = [encode_field(1, count_type), encode_field(1, time_type), *map(self.encode_sample, samples)]
        parts += [bytes(self.function_table), *(encode_field(6, text.encode()) for text in self.strings)]
        parts += [encode_field(9, START_MS * 1_000_000), encode_field(10, seconds * 1_000_000_000)]
        return b"".join([*parts, encode_field(11, time_type), encode_field(12, PERIOD_NS)])
