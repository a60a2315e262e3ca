"""Records to msgpack and back, for the wire and the store."""

from collections.abc import Callable
from typing import Any

import msgspec

from batchyard.sched.model.bitmaps import Bits

PROTOCOL = 2  # commands and daemons talk only to those with the same number
MAX_MESSAGE = 64 << 20  # bytes

MalformedMessage = msgspec.DecodeError


def _encode_bits(value: object) -> bytes:
    if not isinstance(value, Bits):
        raise NotImplementedError(type(value))
    return value.to_bytes((value.bit_length() + 7) // 8, "little")


def _decode_bits(_: type, data: object) -> Bits:
    if not isinstance(data, bytes):
        raise TypeError("Expected `bytes`")  # which msgspec reports as it does its own
    return Bits.from_bytes(data, "little")


_encoder = msgspec.msgpack.Encoder(enc_hook=_encode_bits)
encode = _encoder.encode
encode_into = _encoder.encode_into


def decoder(kind: Any) -> Callable[[bytes | memoryview], Any]:
    """A function that gives a checked value of this type, or raises MalformedMessage."""
    unpack = msgspec.msgpack.Decoder(kind, dec_hook=_decode_bits).decode

    def decode(data: bytes | memoryview) -> Any:
        try:
            return unpack(data)
        except (UnicodeDecodeError, RecursionError) as error:
            raise MalformedMessage(str(error)) from None

    return decode
