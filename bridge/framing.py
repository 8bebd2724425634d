"""Writes and reads `PullReply` without passing its payload through protobuf, which would copy it five times.

The bytes on the wire are those of ordinary protobuf: `data` is field 1, and the other fields follow it.
"""

from typing import NamedTuple

from bridge.v1.weights_pb2 import PullReply

_DATA_TAG = b"\x0a"


class Frame(NamedTuple):
    reply: PullReply  # Without its data.
    data: memoryview


def write(reply: PullReply, data: bytes | memoryview = b"") -> bytes:
    length, varint = len(data), bytearray()
    while length >= 0x80:
        varint.append(length & 0x7F | 0x80)
        length >>= 7
    return b"".join((_DATA_TAG, varint, bytes([length]), data, reply.SerializeToString()))


def read(message: bytes) -> Frame:
    if not message.startswith(_DATA_TAG):  # Another writer may leave the field out, or put it elsewhere.
        reply = PullReply.FromString(message)
        return Frame(reply, memoryview(reply.data))
    length, start = 0, 1
    for start, byte in enumerate(message[1:6], 2):
        length |= (byte & 0x7F) << 7 * (start - 2)
        if byte < 0x80:
            break
    return Frame(PullReply.FromString(message[start + length :]), memoryview(message)[start : start + length])
