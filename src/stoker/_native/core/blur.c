/* Pillow's blurs. Its Gaussian blur is three box blurs along each axis, rounded after each. */
#include <math.h>
#include <string.h>

#include "core.h"

enum { PASSES = 3, FRACTION_BITS = 24, MOST_REACH = 32, CHUNK = 1024 };

/* A box of 2 * radius + 1 whole inputs, and a part of the next input on each side. */
typedef struct {
    ptrdiff_t radius;
    uint32_t whole, part;
} Box;

/* The box of which three have this standard deviation (Gwosdek and others, 2011). */
static Box box_for(float sigma) {
    float variance = sigma * sigma / PASSES;
    float width = (float)sqrt(12.0 * variance + 1.0), inner = (float)floor((width - 1.0) / 2.0);
    float fraction = (2 * inner + 1) * (inner * (inner + 1) - 3 * variance);
    float radius = inner + fraction / (6 * (variance - (inner + 1) * (inner + 1)));
    Box box = {(ptrdiff_t)radius, (uint32_t)((float)(1 << FRACTION_BITS) / (radius * 2 + 1)), 0};
    box.part = ((1u << FRACTION_BITS) - (uint32_t)(2 * box.radius + 1) * box.whole) / 2;
    return box;
}

/* Blend `size` values of each of the box's lines, of which the first and the last count in part. */
INLINE void sum_lines(uint8_t *restrict target, const uint8_t *const *lines, ptrdiff_t size,
                      Box box) {
    const ptrdiff_t last = 2 * box.radius + 2;
    for (ptrdiff_t start = 0; start < size; start += CHUNK) {
        ptrdiff_t count = size - start < CHUNK ? size - start : CHUNK;
        uint16_t sums[CHUNK];
        for (ptrdiff_t i = 0; i < count; i++) sums[i] = lines[1][start + i];
        for (ptrdiff_t line = 2; line < last; line += 2) {
            const uint8_t *one = lines[line] + start, *two = lines[line + 1] + start;
            for (ptrdiff_t i = 0; i < count; i++) sums[i] = (uint16_t)(sums[i] + one[i] + two[i]);
        }
        const uint8_t *before = lines[0] + start, *after = lines[last] + start;
        for (ptrdiff_t i = 0; i < count; i++) {
            uint32_t sum = sums[i] * box.whole + (uint32_t)(before[i] + after[i]) * box.part;
            target[start + i] = (uint8_t)((sum + (1u << (FRACTION_BITS - 1))) >> FRACTION_BITS);
        }
    }
}

/* `sigma` is at most 30. `spare` has room for the image and for 2 * MOST_REACH more pixels. */
INLINE void blur(const Pixels *source, uint8_t *target, uint8_t *spare, float sigma) {
    const Box box = box_for(sigma);
    const ptrdiff_t reach = box.radius + 1, channels = source->channels, height = source->height;
    const ptrdiff_t size = source->width * channels;
    const uint8_t *lines[2 * MOST_REACH + 1];

    /* Along a row, the lines are one padded copy of it at different offsets. */
    uint8_t *padded = spare + reach * channels;
    for (ptrdiff_t line = 0; line <= 2 * reach; line++) lines[line] = spare + line * channels;
    for (ptrdiff_t y = 0; y < height; y++)
        for (int pass = 0; pass < PASSES; pass++) {
            memcpy(padded, (pass ? target : source->data) + y * size, (size_t)size);
            for (ptrdiff_t i = 0; i < reach * channels; i++) {
                padded[-1 - i] = padded[channels - 1 - i];
                padded[size + i] = padded[size + i - channels];
            }
            sum_lines(target + y * size, lines, size, box);
        }
    memcpy(spare, target, (size_t)(height * size));
    for (int pass = 0; pass < PASSES; pass++) {
        uint8_t *from = pass % 2 ? target : spare, *to = pass % 2 ? spare : target;
        for (ptrdiff_t y = 0; y < height; y++) {
            for (ptrdiff_t line = 0, at = y - reach; line <= 2 * reach; line++, at++)
                lines[line] = from + size * (at < 0 ? 0 : at < height ? at : height - 1);
            sum_lines(to + y * size, lines, size, box);
        }
    }
}
DISPATCHED(blur, (const Pixels *source, uint8_t *target, uint8_t *spare, float sigma),
           (source, target, spare, sigma))

/* The SMOOTH filter: a pixel counts 5 times and each neighbour once. `target` holds the border. */
INLINE void smooth(const Pixels *source, uint8_t *restrict target) {
    const ptrdiff_t step = source->channels, size = source->width * step, height = source->height;
    for (ptrdiff_t y = 1; y < height - 1; y++) {
        const uint8_t *row = source->data + y * size, *above = row - size, *below = row + size;
        for (ptrdiff_t i = step; i < size - step; i++) {
            uint16_t sum = (uint16_t)(6 + 5 * row[i] + row[i - step] + row[i + step] +
                                      above[i - step] + above[i] + above[i + step] +
                                      below[i - step] + below[i] + below[i + step]);
            target[y * size + i] = (uint8_t)(sum / 13);
        }
    }
}
DISPATCHED(smooth, (const Pixels *source, uint8_t *target), (source, target))
