/* Undoing the filters of a PNG file's rows.

   Each byte depends on the pixels to its left and above. So the rows of a band are staggered by
   one pixel each, and then a column of the band has no dependence within itself, and is a vector. */
#include <stdlib.h>
#include <string.h>

#include "core.h"

enum { NONE, SUB, UP, AVERAGE, PAETH };
enum { BAND = 32, BLOCK = 16, MOST_PIXEL_BYTES = 8 };

/* Row i begins at `data + i * (step + pixel_bytes)`. All before that in its `step` bytes is 0. */
typedef struct {
    uint8_t *data, *above;
    ptrdiff_t step, rows, size, pixel_bytes;
    uint8_t filters[BAND];
} Band;

static uint8_t *row_of(const Band *band, ptrdiff_t row) {
    return row < 0 ? band->above : band->data + row * (band->step + band->pixel_bytes);
}

static inline int paeth(int left, int up, int corner) {
    int from_left = abs(up - corner), from_up = abs(left - corner);
    int from_corner = abs(left + up - 2 * corner);
    int nearer = from_left <= from_up ? left : up, least = from_left <= from_up ? from_left : from_up;
    return least <= from_corner ? nearer : corner;
}

static void unfilter_plain(const Band *band) {
    const ptrdiff_t size = band->size, back = band->pixel_bytes;
    for (ptrdiff_t y = 0; y < band->rows; y++) {
        uint8_t *row = row_of(band, y);
        const uint8_t *above = row_of(band, y - 1), filter = band->filters[y];
        for (ptrdiff_t x = 0; filter != NONE && x < size; x++) {
            int left = x < back ? 0 : row[x - back], up = above[x];
            int guess = filter == SUB       ? left
                        : filter == UP      ? up
                        : filter == AVERAGE ? (left + up) / 2
                                            : paeth(left, up, x < back ? 0 : above[x - back]);
            row[x] = (uint8_t)(row[x] + guess);
        }
    }
}

#if HAS_AVX2_KERNELS
/* Transpose the 16 by 16 bytes in each half of the vectors. */
AVX2 INLINE void transpose_halves(__m256i *restrict target, const __m256i *restrict source) {
    __m256i stages[3][BLOCK];
#pragma GCC unroll 4
    for (int stage = 0; stage < 4; stage++) {
        const __m256i *from = stage ? stages[stage - 1] : source;
        __m256i *to = stage < 3 ? stages[stage] : target;
#pragma GCC unroll 8
        for (int i = 0; i < BLOCK / 2; i++) {
            to[2 * i] = _mm256_unpacklo_epi8(from[i], from[i + BLOCK / 2]);
            to[2 * i + 1] = _mm256_unpackhi_epi8(from[i], from[i + BLOCK / 2]);
        }
    }
}

AVX2 INLINE __m256i at_most(__m256i one, __m256i other) {
    return _mm256_cmpeq_epi8(_mm256_min_epu8(one, other), one);
}

AVX2 INLINE __m256i distance(__m256i one, __m256i other) {
    return _mm256_sub_epi8(_mm256_max_epu8(one, other), _mm256_min_epu8(one, other));
}

AVX2 INLINE __m256i paeth_avx2(__m256i left, __m256i up, __m256i corner) {
    __m256i from_left = distance(up, corner), from_up = distance(left, corner);
    /* With both on one side of it, the corner is the farthest, and 255 can stand for a sum. */
    __m256i same_side = _mm256_cmpeq_epi8(at_most(up, corner), at_most(left, corner));
    __m256i from_corner = _mm256_or_si256(same_side, distance(from_left, from_up));
    __m256i nearer = _mm256_blendv_epi8(up, left, at_most(from_left, from_up));
    return _mm256_blendv_epi8(corner, nearer, at_most(_mm256_min_epu8(from_left, from_up), from_corner));
}

AVX2 static void unfilter_avx2(const Band *band) {
    const ptrdiff_t back = band->pixel_bytes, step = band->step;
    const __m256i filters = _mm256_loadu_si256((const __m256i *)band->filters);
    __m256i uses[PAETH + 1], lines[BLOCK], columns[BLOCK];
    for (int i = SUB; i <= PAETH; i++) uses[i] = _mm256_cmpeq_epi8(filters, _mm256_set1_epi8((char)i));
    /* The block's columns and what lies above them, after the last few of the block before. */
    __m256i results[MOST_PIXEL_BYTES + BLOCK] = {{0}}, ups[MOST_PIXEL_BYTES + BLOCK] = {{0}};
    for (ptrdiff_t x = 0; x < band->size + (band->rows - 1) * back; x += BLOCK) {
        uint8_t *upper = band->data + x, *lower = upper + BLOCK * step;
        for (int i = 0; i < BLOCK; i++)
            lines[i] = _mm256_loadu2_m128i((__m128i *)(lower + i * step), (__m128i *)(upper + i * step));
        transpose_halves(columns, lines);
        for (int i = 0; i < BLOCK; i++) {
            const ptrdiff_t at = MOST_PIXEL_BYTES + i;
            __m256i left = results[at - back], corner = ups[at - back];
            __m256i top = _mm256_permute2x128_si256(left, _mm256_set1_epi8((char)band->above[x + i]), 2);
            __m256i up = ups[at] = _mm256_alignr_epi8(left, top, 15);
            __m256i is_odd = _mm256_and_si256(_mm256_xor_si256(left, up), _mm256_set1_epi8(1));
            __m256i average = _mm256_sub_epi8(_mm256_avg_epu8(left, up), is_odd);
            __m256i guess = (left & uses[SUB]) | (up & uses[UP]) | (average & uses[AVERAGE]) |
                            (paeth_avx2(left, up, corner) & uses[PAETH]);
            results[at] = _mm256_add_epi8(columns[i], guess);
        }
        transpose_halves(lines, results + MOST_PIXEL_BYTES);
        for (int i = 0; i < BLOCK; i++)
            _mm256_storeu2_m128i((__m128i *)(lower + i * step), (__m128i *)(upper + i * step), lines[i]);
        for (int i = 0; i < MOST_PIXEL_BYTES; i++) results[i] = results[BLOCK + i], ups[i] = ups[BLOCK + i];
    }
}

/* As `pick`, for as many pixels as whole vectors can write. The result is their count. */
AVX2 static ptrdiff_t pick_avx2(uint8_t *target, const uint8_t *row, ptrdiff_t width,
                                ptrdiff_t pixel_bytes, const uint8_t *order, ptrdiff_t channels) {
    const ptrdiff_t group = BLOCK / (pixel_bytes > channels ? pixel_bytes : channels);
    uint8_t places[BLOCK] = {0};
    for (ptrdiff_t x = 0; x < group; x++)
        for (ptrdiff_t i = 0; i < channels; i++) places[x * channels + i] = (uint8_t)(x * pixel_bytes + order[i]);
    const __m128i shuffle = _mm_loadu_si128((const __m128i *)places);
    ptrdiff_t x = 0;
    for (; (width - x) * channels >= BLOCK; x += group) {
        __m128i bytes = _mm_loadu_si128((const __m128i *)(row + x * pixel_bytes));
        _mm_storeu_si128((__m128i *)(target + x * channels), _mm_shuffle_epi8(bytes, shuffle));
    }
    return x;
}
#endif

/* Copy the bytes that `order` names from each pixel of a row. */
static void pick(uint8_t *target, const uint8_t *row, ptrdiff_t width, ptrdiff_t pixel_bytes,
                 const uint8_t *order, ptrdiff_t channels) {
    if (channels == pixel_bytes && !memcmp(order, "\0\1\2\3\4\5\6\7", (size_t)channels)) {
        memcpy(target, row, (size_t)(width * channels));
        return;
    }
    ptrdiff_t x = 0;
#if HAS_AVX2_KERNELS
    if (use_avx2) x = pick_avx2(target, row, width, pixel_bytes, order, channels);
#endif
    for (; x < width; x++)
        for (ptrdiff_t i = 0; i < channels; i++) target[x * channels + i] = row[x * pixel_bytes + order[i]];
}

/* Unfilter `source`, in which each row follows the number of its filter, and write its bottom
   right corner to the dense `target`. Pixels have up to 8 bytes. The result is 0, or -1. */
int stoker_png_unfilter(const Pixels *source, const Pixels *target, const uint8_t *order) {
    const ptrdiff_t pixel_bytes = source->channels, size = source->width * pixel_bytes;
    const ptrdiff_t top = source->height - target->height, left = source->width - target->width;
    /* An odd number of cache lines, so that a column's bytes do not evict each other. */
    Band band = {NULL, NULL, ((size + BAND * pixel_bytes + 2 * BLOCK) / 64 + 1) * 64 | 64, 0, size, pixel_bytes, {0}};
    if (!(band.data = calloc(BAND + 1, (size_t)band.step))) return -1;
    band.above = band.data + BAND * band.step;
    for (ptrdiff_t first = 0; first < source->height; first += BAND) {
        band.rows = source->height - first < BAND ? source->height - first : BAND;
        for (ptrdiff_t y = 0; y < band.rows; y++) {
            const uint8_t *row = source->data + (first + y) * source->row_step;
            band.filters[y] = row[-1];
            memcpy(row_of(&band, y), row, (size_t)size);
        }
#if HAS_AVX2_KERNELS
        if (use_avx2) unfilter_avx2(&band);
        else
#endif
            unfilter_plain(&band);
        for (ptrdiff_t y = first < top ? top - first : 0; y < band.rows; y++)
            pick(target->data + (first + y - top) * target->row_step, row_of(&band, y) + left * pixel_bytes,
                 target->width, pixel_bytes, order, target->channels);
        memcpy(band.above, row_of(&band, band.rows - 1), (size_t)size);
    }
    free(band.data);
    return 0;
}
