/* One pass of a resize, with the arithmetic of Pillow's or of torch's for 8-bit images.

   An output is a weighted sum of neighbouring inputs, with weights of 22 fractional bits. torch
   keeps only as many as fit in 16 bits. Summing whole rows vectorises well, so the horizontal pass
   transposes blocks of rows and does the same. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"

enum { FRACTION_BITS = 22, HALF = 1 << (FRACTION_BITS - 1) };
enum { LOW_BITS = 11 };   /* A weight is split here, so that both parts fit in 16 bits. */
enum { BLOCK_ROWS = 32 }; /* Transposed together. */
enum { MOST_SIDE = 1 << 24 };
static const double PI = 3.14159265358979323846;

/* The inputs of one output. */
typedef struct {
    ptrdiff_t first, count;
    int32_t *weights; /* Followed by a zero, so that they can be taken in pairs. */
    int16_t *high, *low; /* A weight's two parts. Or NULL and a short weight, */
    int bits;            /* with so many fractional bits. */
} Taps;

static double sinc(double x) { return x == 0.0 ? 1.0 : sin(x * PI) / (x * PI); }

/* The order of the operations decides the last bit. */
static inline double filter_at(int filter, double x) {
    double distance = fabs(x);
    switch (filter) {
        case FILTER_BOX:
            return x > -0.5 && x <= 0.5;
        case FILTER_BILINEAR:
            return distance < 1.0 ? 1.0 - distance : 0.0;
        case FILTER_BICUBIC:
            if (distance < 1.0) return (1.5 * distance - 2.5) * distance * distance + 1.0;
            if (distance < 2.0) return (((distance - 5.0) * distance + 8.0) * distance - 4.0) * -0.5;
            return 0.0;
        default:
            return x >= -3.0 && x < 3.0 ? sinc(x) * sinc(x / 3.0) : 0.0;
    }
}

static double radius_of(int filter, const Axis *axis) {
    static const double radii[] = {[FILTER_LANCZOS] = 3.0, [FILTER_BILINEAR] = 1.0,
                                   [FILTER_BICUBIC] = 2.0, [FILTER_BOX] = 0.5};
    return radii[filter] * (axis->scale < 1.0 ? 1.0 : axis->scale);
}

/* Write the shares of an output's inputs, before any rounding. The result is their count. */
static ptrdiff_t find_shares(int filter, const Axis *axis, ptrdiff_t output, double *shares,
                             ptrdiff_t *first) {
    const double radius = radius_of(filter, axis), step = axis->scale < 1.0 ? 1.0 : 1.0 / axis->scale;
    double centre = axis->origin + ((double)output + 0.5) * axis->scale, total = 0.0;
    ptrdiff_t start = (ptrdiff_t)(centre - radius + 0.5), end = (ptrdiff_t)(centre + radius + 0.5);
    if (start < 0) start = 0;
    if (end > axis->input_size) end = axis->input_size;
    for (ptrdiff_t tap = 0; tap < end - start; tap++)
        total += shares[tap] = filter_at(filter, ((double)(start + tap) - centre + 0.5) * step);
    for (ptrdiff_t tap = 0; total != 0.0 && tap < end - start; tap++) shares[tap] /= total;
    *first = start;
    return end - start;
}

/* Whether torch, whose compiler may order or fuse the steps otherwise, might round it the other
   way. With such a scale no step before the division rounds at all. */
static int is_close_call(double weight, double scale) {
    if (fabs(fabs(weight - (double)(int32_t)weight) - 0.5) > 1e-7) return 0;
    double steps = 4096.0 * scale;
    return !(scale <= 1.0 ? steps == floor(steps) : scale == 2.0 || scale == 4.0 || scale == 8.0);
}

/* The most fractional bits with which every weight of the whole output fits in 16 bits, or 0. */
static int short_bits(int filter, const Axis *axis, double *shares) {
    double most = 0.0;
    ptrdiff_t first;
    for (ptrdiff_t output = 0; output < axis->short_outputs; output++)
        for (ptrdiff_t tap = find_shares(filter, axis, output, shares, &first); tap-- > 0;)
            most = shares[tap] > most ? shares[tap] : most;
    int bits = 0;
    for (double next = 2.0 * most; bits < FRACTION_BITS; bits++, next *= 2.0) {
        if (fabs(next - (INT16_MAX + 0.5)) < 1e-7) return 0;
        if (next + 0.5 > INT16_MAX + 1.0) break;
    }
    return bits;
}

/* The taps of `outputs` outputs in one allocation, or NULL if any is outside the `held` inputs. */
static Taps *make_taps(int filter, const Axis *axis, ptrdiff_t outputs, ptrdiff_t held) {
    /* Within these bounds no position or size below overflows. A NaN fails them too. */
    if (!(axis->scale > 0.0 && axis->scale <= MOST_SIDE && fabs(axis->origin) <= MOST_SIDE) ||
        filter < FILTER_LANCZOS || filter > FILTER_BOX || axis->output_first < 0 ||
        axis->output_first > MOST_SIDE || outputs > MOST_SIDE || axis->short_outputs > MOST_SIDE)
        return NULL;
    size_t room = 2 * (size_t)ceil(radius_of(filter, axis)) + 4, cells = room * (size_t)outputs;
    Taps *all = calloc(1, (size_t)outputs * sizeof(Taps) + room * sizeof(double) + cells * 8);
    if (!all) return NULL;
    double *shares = (double *)(all + outputs);
    int32_t *weights = (int32_t *)(shares + room);
    int16_t *high = (int16_t *)(weights + cells), *low = high + cells;
    const int is_short = axis->short_outputs > 0;
    const int bits = is_short ? short_bits(filter, axis, shares) : FRACTION_BITS;
    if (!bits) goto refuse;

    for (ptrdiff_t output = 0; output < outputs; output++) {
        ptrdiff_t first, count = find_shares(filter, axis, axis->output_first + output, shares, &first);
        Taps taps = {first - axis->input_first, count, weights, is_short ? NULL : high, low, bits};
        if (taps.first < 0 || taps.count < 1 || taps.first + taps.count > held) goto refuse;
        for (ptrdiff_t tap = 0; tap < taps.count; tap++) {
            if (fabs(shares[tap]) > 2.0) goto refuse; /* Pillow's own sums would overflow. */
            double exact = shares[tap] * (1 << bits);
            int32_t weight = (int32_t)(exact + (exact < 0.0 ? -0.5 : 0.5));
            if (is_short && (abs(weight) > INT16_MAX || is_close_call(exact, axis->scale))) goto refuse;
            weights[tap] = weight * (1 << (FRACTION_BITS - bits));
            high[tap] = (int16_t)(weight >> LOW_BITS);
            low[tap] = (int16_t)(is_short ? weight : weight & ((1 << LOW_BITS) - 1));
        }
        all[output] = taps;
        weights += room, high += room, low += room;
    }
    return all;
refuse:
    free(all);
    return NULL;
}

/* target[i] = the weighted sum of rows[tap * step + i], for each i below `size`. */
static void sum_rows_plain(uint8_t *target, const uint8_t *rows, ptrdiff_t step, ptrdiff_t size,
                           const Taps *taps) {
    enum { CHUNK = 96 };
    for (ptrdiff_t start = 0; start < size; start += CHUNK) {
        ptrdiff_t count = size - start < CHUNK ? size - start : CHUNK;
        uint32_t sums[CHUNK]; /* Unsigned, so that a passing overflow wraps as it does in AVX2. */
        for (ptrdiff_t i = 0; i < count; i++) sums[i] = HALF;
        for (ptrdiff_t tap = 0; tap < taps->count; tap++) {
            const uint8_t *row = rows + tap * step + start;
            uint32_t weight = (uint32_t)taps->weights[tap];
            for (ptrdiff_t i = 0; i < count; i++) sums[i] += row[i] * weight;
        }
        for (ptrdiff_t i = 0; i < count; i++) {
            int32_t value = (int32_t)sums[i] >> FRACTION_BITS;
            target[start + i] = (uint8_t)(value < 0 ? 0 : value > 255 ? 255 : value);
        }
    }
}

#if HAS_AVX2_KERNELS
AVX2 static inline __m256i pair_of(const int16_t *weights) {
    int32_t pair;
    memcpy(&pair, weights, sizeof pair);
    return _mm256_set1_epi32(pair);
}

/* As `sum_rows_plain`, for a size of 32 or more. */
AVX2 INLINE void sum_vectors(uint8_t *target, const uint8_t *rows, ptrdiff_t step, ptrdiff_t size,
                             const Taps *taps, int is_split) {
    const int bits = is_split ? FRACTION_BITS : taps->bits;
    const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (bits - 1));
    const int16_t *high_weights = taps->high, *low_weights = taps->low;
    const ptrdiff_t count = taps->count;
    for (ptrdiff_t next = 0; next < size; next += 32) {
        ptrdiff_t start = next + 32 > size ? size - 32 : next; /* The last vector overlaps. */
        __m256i high[4], low[4];
        for (int i = 0; i < 4; i++) high[i] = zero, low[i] = half;
        for (ptrdiff_t tap = 0; tap < count; tap += 2) {
            const uint8_t *row = rows + tap * step + start;
            __m256i one = _mm256_loadu_si256((const __m256i *)row);
            __m256i two = _mm256_loadu_si256((const __m256i *)(tap + 1 < count ? row + step : row));
            __m256i front = _mm256_unpacklo_epi8(one, two), back = _mm256_unpackhi_epi8(one, two);
            __m256i pairs[4] = {_mm256_unpacklo_epi8(front, zero), _mm256_unpackhi_epi8(front, zero),
                                _mm256_unpacklo_epi8(back, zero), _mm256_unpackhi_epi8(back, zero)};
            __m256i high_pair = is_split ? pair_of(high_weights + tap) : zero;
            __m256i low_pair = pair_of(low_weights + tap);
            for (int i = 0; i < 4; i++) {
                if (is_split) high[i] = _mm256_add_epi32(high[i], _mm256_madd_epi16(pairs[i], high_pair));
                low[i] = _mm256_add_epi32(low[i], _mm256_madd_epi16(pairs[i], low_pair));
            }
        }
        for (int i = 0; i < 4; i++) {
            low[i] = _mm256_add_epi32(low[i], _mm256_slli_epi32(high[i], LOW_BITS));
            low[i] = _mm256_srai_epi32(low[i], bits);
        }
        __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(low[0], low[1]),
                                            _mm256_packs_epi32(low[2], low[3]));
        _mm256_storeu_si256((__m256i *)(target + start), bytes);
    }
}

AVX2 static void sum_rows_avx2(uint8_t *target, const uint8_t *rows, ptrdiff_t step,
                               ptrdiff_t size, const Taps *taps) {
    if (taps->high) sum_vectors(target, rows, step, size, taps, 1);
    else sum_vectors(target, rows, step, size, taps, 0);
}

/* Transpose 8 by 8 three-byte pixels. No byte outside them is read or written. */
AVX2 static inline void transpose_tile_avx2(uint8_t *target, ptrdiff_t target_step,
                                            const uint8_t *source, ptrdiff_t source_step) {
    const __m256i widen = _mm256_setr_epi8(0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1, 9, 10, 11, -1, 4,
                                           5, 6, -1, 7, 8, 9, -1, 10, 11, 12, -1, 13, 14, 15, -1);
    const __m256i narrow = _mm256_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1,
                                            0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    __m256i lines[8], twos[8], fours[8];
    for (int i = 0; i < 8; i++) {
        const uint8_t *row = source + i * source_step;
        __m256i bytes = _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)row));
        bytes = _mm256_inserti128_si256(bytes, _mm_loadu_si128((const __m128i *)(row + 8)), 1);
        lines[i] = _mm256_shuffle_epi8(bytes, widen);
    }
    for (int i = 0; i < 8; i += 2) {
        twos[i] = _mm256_unpacklo_epi32(lines[i], lines[i + 1]);
        twos[i + 1] = _mm256_unpackhi_epi32(lines[i], lines[i + 1]);
    }
    for (int i = 0; i < 8; i += 4)
        for (int j = 0; j < 2; j++) {
            fours[i + 2 * j] = _mm256_unpacklo_epi64(twos[i + j], twos[i + j + 2]);
            fours[i + 2 * j + 1] = _mm256_unpackhi_epi64(twos[i + j], twos[i + j + 2]);
        }
    /* The low lanes now hold column i, and the high lanes column i + 4. */
    for (int i = 0; i < 4; i++) {
        __m256i upper = _mm256_shuffle_epi8(fours[i], narrow);
        __m256i lower = _mm256_shuffle_epi8(fours[i + 4], narrow);
        __m256i head = _mm256_or_si256(upper, _mm256_slli_si256(lower, 12));
        __m256i tail = _mm256_srli_si256(lower, 4);
        uint8_t *near = target + i * target_step, *far = near + 4 * target_step;
        _mm_storeu_si128((__m128i *)near, _mm256_castsi256_si128(head));
        _mm_storel_epi64((__m128i *)(near + 16), _mm256_castsi256_si128(tail));
        _mm_storeu_si128((__m128i *)far, _mm256_extracti128_si256(head, 1));
        _mm_storel_epi64((__m128i *)(far + 16), _mm256_extracti128_si256(tail, 1));
    }
}

/* As `transpose`, for 3 channels and at least 8 by 8 pixels. The last tiles overlap. */
AVX2 static void transpose_avx2(uint8_t *target, ptrdiff_t target_step, const uint8_t *source,
                                ptrdiff_t source_step, ptrdiff_t height, ptrdiff_t width) {
    for (ptrdiff_t next_y = 0; next_y < height; next_y += 8)
        for (ptrdiff_t next_x = 0; next_x < width; next_x += 8) {
            ptrdiff_t y = next_y + 8 > height ? height - 8 : next_y;
            ptrdiff_t x = next_x + 8 > width ? width - 8 : next_x;
            transpose_tile_avx2(target + x * target_step + 3 * y, target_step,
                                source + y * source_step + 3 * x, source_step);
        }
}
#endif

static void sum_rows(uint8_t *target, const uint8_t *source, ptrdiff_t step, ptrdiff_t size,
                     const Taps *taps) {
    const uint8_t *rows = source + taps->first * step;
#if HAS_AVX2_KERNELS
    if (use_avx2 && size >= 32) {
        sum_rows_avx2(target, rows, step, size, taps);
        return;
    }
#endif
    sum_rows_plain(target, rows, step, size, taps);
}

/* Write the columns of `height` rows of `width` pixels as rows. */
static void transpose(uint8_t *restrict target, ptrdiff_t target_step,
                      const uint8_t *restrict source, ptrdiff_t source_step, ptrdiff_t height,
                      ptrdiff_t width, ptrdiff_t channels) {
#if HAS_AVX2_KERNELS
    if (use_avx2 && channels == 3 && height >= 8 && width >= 8) {
        transpose_avx2(target, target_step, source, source_step, height, width);
        return;
    }
#endif
    for (ptrdiff_t y = 0; y < height; y++) {
        const uint8_t *row = source + y * source_step;
        if (channels == 1)
            for (ptrdiff_t x = 0; x < width; x++) target[x * target_step + y] = row[x];
        else
            for (ptrdiff_t x = 0; x < width; x++)
                memcpy(target + x * target_step + 3 * y, row + 3 * x, 3);
    }
}

static int resize_rows(const Pixels *source, const Pixels *target, const Taps *taps) {
    ptrdiff_t channels = source->channels, step = BLOCK_ROWS * channels;
    uint8_t *before = calloc((size_t)(source->width + target->width), (size_t)step);
    if (!before) return -1;
    uint8_t *after = before + source->width * step;
    for (ptrdiff_t y = 0; y < source->height; y += BLOCK_ROWS) {
        ptrdiff_t rows = source->height - y < BLOCK_ROWS ? source->height - y : BLOCK_ROWS;
        ptrdiff_t whole_vectors = (rows * channels + 31) / 32 * 32;
        transpose(before, step, source->data + y * source->row_step, source->row_step, rows,
                  source->width, channels);
        for (ptrdiff_t x = 0; x < target->width; x++)
            sum_rows(after + x * step, before, step, whole_vectors, &taps[x]);
        transpose(target->data + y * target->row_step, target->row_step, after, step,
                  target->width, rows, channels);
    }
    free(before);
    return 0;
}

/* Resize along one axis. Both views have 1 or 3 channels, with no gap between a row's pixels.
   The result is 0, or -1 if it cannot be done. */
int stoker_resize(const Pixels *source, const Pixels *target, int filter, int vertical,
                  const Axis *axis) {
    Taps *taps = vertical ? make_taps(filter, axis, target->height, source->height)
                          : make_taps(filter, axis, target->width, source->width);
    int result = taps ? 0 : -1;
    if (taps && vertical)
        for (ptrdiff_t y = 0; y < target->height; y++)
            sum_rows(target->data + y * target->row_step, source->data, source->row_step,
                     target->width * target->channels, &taps[y]);
    else if (taps)
        result = resize_rows(source, target, taps);
    free(taps);
    return result;
}
