/* Copying pixels and samples to where they end up. */
#include <string.h>

#include "core.h"

/* Inlined once for each item size, which turns each `memcpy` into one move. */
static inline __attribute__((always_inline)) void look_up(const Pixels *source,
                                                          const uint8_t *restrict tables,
                                                          ptrdiff_t item, int planar,
                                                          uint8_t *restrict target) {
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

#if HAS_AVX2_KERNELS
AVX2 static void stream_avx2(uint8_t *target, const uint8_t *source, size_t size) {
    size_t done = -(uintptr_t)target % 64;
    memcpy(target, source, done);
    for (; done + 64 <= size; done += 64)
        for (size_t at = done; at < done + 64; at += 32)
            _mm256_stream_si256((__m256i *)(target + at),
                                _mm256_loadu_si256((const __m256i *)(source + at)));
    _mm_sfence();
    memcpy(target + done, source + done, size - done);
}
#endif

/* A `memcpy` that goes past the caches, for memory that this core will not read again. */
void stoker_stream(void *target, const void *source, size_t size) {
#if HAS_AVX2_KERNELS
    if (use_avx2 && size >= 64) {
        stream_avx2(target, source, size);
        return;
    }
#endif
    memcpy(target, source, size);
}
