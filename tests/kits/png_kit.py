"""PNG files of every colour type, depth, filter and interlacing, sound or damaged."""

import struct
import zlib

import numpy as np
from speedups_kit import damaged

KINDS = {0: (1, 2, 4, 8, 16), 2: (8, 8, 16), 3: (1, 2, 4, 8), 4: (8, 16), 6: (8, 16)}
CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
PASSES = (
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
)


def chunk(kind, data):
    return struct.pack(">I4s", len(data), kind) + data + struct.pack(">I", zlib.crc32(kind + data))


def filtered_rows(rng, width, height, bits):
    """Any bytes are valid after a filter's number. Small ones make the ties that filters break."""
    values = np.random.default_rng(rng.getrandbits(32))
    shape = height, 1 + (width * bits + 7) // 8
    rows = values.integers(*rng.choice([(0, 256), (-2, 3)]), shape).astype(np.uint8)
    rows[:, 0] = values.choice(rng.choice([range(5), range(5), [rng.randrange(5)]]), height)
    return rows.tobytes() if width else b""


def other_chunks(rng, kind, depth):
    """Those ahead of the pixels, and those after them."""
    before, after = [], []
    if rng.random() < 0.2:
        before.append(chunk(b"gAMA", struct.pack(">I", rng.choice([45455, 100000]))))
    colours = rng.choice([1 << depth, 1 << depth, rng.randint(1, 1 << depth)])
    if kind == 3:
        before.append(chunk(b"PLTE", rng.randbytes(3 * colours)))
    if kind in (0, 2, 3) and rng.random() < 0.2:
        clear = (
            rng.choice([b"\0", rng.randbytes(colours)]) if kind == 3 else b"\0\1" * CHANNELS[kind]
        )
        rng.choice([before, before, after]).append(chunk(b"tRNS", clear))
    turned = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0%c\0\0\0\0\0\0" % rng.randint(1, 8)
    for extra in ((b"tEXt", b"Title\0x"), (b"prVt", b"1"), (b"eXIf", turned), (b"zTXt", b"k\0\1")):
        if rng.random() < 0.06:
            rng.choice([before, after]).append(chunk(*extra))
    return before, after


def any_png(rng, width, height, is_damaged=False):
    kind = rng.choice([*KINDS, 2, 0, 3])
    depth, is_interlaced = rng.choice(KINDS[kind]), rng.random() < 0.08
    passes = PASSES if is_interlaced else [(0, 0, 1, 1)]
    sizes = [(len(range(x, width, dx)), len(range(y, height, dy))) for x, y, dx, dy in passes]
    rows = b"".join(filtered_rows(rng, *size, depth * CHANNELS[kind]) for size in sizes)
    fault = rng.randrange(7) if is_damaged else None
    # The first five leave every chunk's checksum right.
    if fault == 0:
        rows = rows[: rng.randrange(len(rows))]
    elif fault == 1:
        rows += bytes(rng.choice([1, 1 << 20]))
    elif fault == 2:
        last = len(rows) - len(rows) // height
        rows = rows[:last] + b"\5" + rows[last + 1 :]
    stream = zlib.compress(rows, rng.choice([0, 1, 6]))
    if fault in (3, 4):
        stream = damaged(rng, stream) if fault == 3 else stream[:-1] + bytes([stream[-1] ^ 1])
    step = rng.choice([len(stream) or 1, 8192, max(1, len(stream) - 2), 1 + len(stream) // 9])
    pixels = [chunk(b"IDAT", stream[at : at + step]) for at in range(0, len(stream), step)]
    before, after = other_chunks(rng, kind, depth)
    header = chunk(
        b"IHDR", struct.pack(">IIBBBBB", width, height, depth, kind, 0, 0, is_interlaced)
    )
    data = b"".join([b"\x89PNG\r\n\x1a\n", header, *before, *pixels, *after, chunk(b"IEND", b"")])
    return damaged(rng, data) if fault in (5, 6) else data
