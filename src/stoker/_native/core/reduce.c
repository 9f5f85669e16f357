/* Shrinking an image by whole factors, with the arithmetic of Pillow's `reduce`. */
#include <string.h>

#include "core.h"

/* Write the means of `count` blocks of `across` pixels, from the sums of their `down` rows. */
INLINE void means(uint8_t *restrict target, const uint32_t *restrict sums, ptrdiff_t count,
                  ptrdiff_t channels, ptrdiff_t across, ptrdiff_t down) {
    const uint32_t area = (uint32_t)(across * down);
    const uint32_t share = (uint32_t)(4294967296.0f / (float)(256 * area));
    for (ptrdiff_t x = 0; x < count; x++)
        for (ptrdiff_t channel = 0; channel < channels; channel++) {
            uint32_t sum = area / 2;
            for (ptrdiff_t i = 0; i < across; i++) sum += sums[(x * across + i) * channels + channel];
            target[x * channels + channel] = (uint8_t)(sum * share >> 24);
        }
}

/* `source` has 1 or 3 channels, with no gap between a row's pixels. `sums` has room for a row.
   The blocks at the right and bottom edges may be smaller. */
INLINE void reduce(const Pixels *source, uint8_t *restrict target, uint32_t *restrict sums,
                   int across, int down) {
    const Pixels view = *source;
    const ptrdiff_t size = view.width * view.channels, whole = view.width / across;
    for (ptrdiff_t top = 0; top < view.height; top += down) {
        const ptrdiff_t rows = view.height - top < down ? view.height - top : down;
        memset(sums, 0, (size_t)size * sizeof *sums);
        for (ptrdiff_t y = top; y < top + rows; y++)
            for (ptrdiff_t i = 0; i < size; i++) sums[i] += view.data[y * view.row_step + i];
        if (view.channels == 1) means(target, sums, whole, 1, across, rows);
        else if (across == 2) means(target, sums, whole, 3, 2, rows);
        else means(target, sums, whole, 3, across, rows);
        target += whole * view.channels;
        if (view.width % across) {
            means(target, sums + whole * across * view.channels, 1, view.channels, view.width % across, rows);
            target += view.channels;
        }
    }
}
DISPATCHED(reduce, (const Pixels *source, uint8_t *target, uint32_t *sums, int across, int down),
           (source, target, sums, across, down))
