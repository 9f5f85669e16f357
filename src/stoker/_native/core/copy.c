/* Copying pixels to where they end up. */
#include <string.h>

#include "core.h"

/* Inlined once for each item size, which turns each `memcpy` into one move. */
INLINE void look_up(const Pixels *source, const uint8_t *restrict tables, ptrdiff_t item,
                    int planar, uint8_t *restrict target) {
    const Pixels view = *source;
    const ptrdiff_t pixel_step = planar ? item : item * view.channels;
    const ptrdiff_t channel_step = planar ? item * view.height * view.width : item;
    const size_t size = (size_t)item;
    for (ptrdiff_t y = 0; y < view.height; y++) {
        const uint8_t *from = view.data + y * view.row_step;
        uint8_t *to = target + y * view.width * pixel_step;
        for (ptrdiff_t channel = 0; channel < view.channels; channel++) {
            const uint8_t *table = tables + 256 * item * channel;
            const uint8_t *values = from + channel * view.channel_step;
            uint8_t *items = to + channel * channel_step;
#pragma GCC unroll 8
            for (ptrdiff_t x = 0; x < view.width; x++)
                memcpy(items + x * pixel_step, table + item * values[x * view.pixel_step], size);
        }
    }
}

/* Replace each value by its entry in its channel's table of 256 items. `target` is dense: channel
   after channel if `planar`, and else pixel after pixel. */
void stoker_look_up(const Pixels *source, const void *tables, int item_size, int planar,
                    void *target) {
    if (item_size == 4 && planar) look_up(source, tables, 4, 1, target);
    else if (item_size == 4) look_up(source, tables, 4, 0, target);
    else if (item_size == 1) look_up(source, tables, 1, planar, target);
    else if (item_size == 2) look_up(source, tables, 2, planar, target);
    else look_up(source, tables, 8, planar, target);
}

/* Copy a view to dense memory. The usual views have loops of their own, with constant steps. */
INLINE void pack(const Pixels *source, uint8_t *restrict target) {
    const Pixels view = *source;
    for (ptrdiff_t y = 0; y < view.height; y++, target += view.width * view.channels) {
        const uint8_t *restrict row = view.data + y * view.row_step;
        if (view.channels == 3 && view.channel_step == 0 && view.pixel_step == 1)
            for (ptrdiff_t x = 0; x < view.width; x++)
                target[3 * x] = target[3 * x + 1] = target[3 * x + 2] = row[x];
        else if (view.channels == 3 && view.pixel_step == 1)
            for (ptrdiff_t x = 0; x < view.width; x++)
                for (ptrdiff_t channel = 0; channel < 3; channel++)
                    target[3 * x + channel] = row[x + channel * view.channel_step];
        else if (view.channels == 1 && view.pixel_step == -1)
            for (ptrdiff_t x = 0; x < view.width; x++) target[x] = row[-x];
        else if (view.channels == 3 && view.channel_step == 1)
#pragma GCC unroll 4
            for (ptrdiff_t x = 0; x < view.width; x++)
                memcpy(target + 3 * x, row + x * view.pixel_step, 3);
        else
            for (ptrdiff_t x = 0; x < view.width; x++)
                for (ptrdiff_t channel = 0; channel < view.channels; channel++)
                    *(target + x * view.channels + channel) =
                        row[x * view.pixel_step + channel * view.channel_step];
    }
}
DISPATCHED(pack, (const Pixels *source, uint8_t *target), (source, target))
