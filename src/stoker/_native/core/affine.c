/* Pillow's affine transform with a bilinear or bicubic filter, in its double arithmetic.

   A pixel's channels are one vector. The order of the operations decides the last bit. */
#include <string.h>

#include "core.h"

enum { LANES = 4, BORDER = 2 };
typedef double Wide __attribute__((vector_size(LANES * sizeof(double))));
typedef float Narrow __attribute__((vector_size(LANES * sizeof(float)), aligned(4), may_alias));
typedef int32_t Whole __attribute__((vector_size(LANES * sizeof(int32_t))));

/* Macros, since how a function passes these vectors depends on the processor. */
#define WIDEN(v) ((Wide){(v)[0], (v)[1], (v)[2], (v)[3]})
#define LINEAR(a, b, at) ((a) + ((b) - (a)) * (at))
#define CUBIC(v, at)                                                     \
    ((v)[1] + (at) * (((v)[2] - (v)[0]) +                                \
                      (at) * ((2 * ((v)[0] - (v)[1]) + (v)[2] - (v)[3]) + \
                              (at) * ((v)[1] - (v)[0] - (v)[2] + (v)[3]))))

INLINE ptrdiff_t clamp(ptrdiff_t at, ptrdiff_t size) {
    return at < 0 ? 0 : at < size ? at : size - 1;
}

/* The source as floats, with its outermost pixels repeated, so that no tap needs a check. */
INLINE void widen(const Pixels source, Narrow *restrict to) {
    const ptrdiff_t next = source.channels / 3;
    for (ptrdiff_t y = -BORDER; y < source.height + BORDER; y++) {
        const uint8_t *row = source.data + clamp(y, source.height) * source.width * source.channels;
        for (ptrdiff_t x = -BORDER; x < source.width + BORDER; x++) {
            const uint8_t *pixel = row + clamp(x, source.width) * source.channels;
            *to++ = __builtin_convertvector((Whole){pixel[0], pixel[next], pixel[2 * next], 0}, Narrow);
        }
    }
}

/* Pixels of `target` that fall outside the source keep their colour. `spare` has room for LANES
   floats for each pixel of the source with its border. */
INLINE void affine(const Pixels *source, const Pixels *target, float *spare, const double *matrix,
                   int filter) {
    const Pixels from = *source, to = *target;
    const ptrdiff_t step = from.width + 2 * BORDER;
    double m[6];
    memcpy(m, matrix, sizeof m);
    widen(from, (Narrow *)spare);
    for (ptrdiff_t row = 0; row < to.height; row++)
        for (ptrdiff_t column = 0; column < to.width; column++) {
            double across = (double)column + 0.5, down = (double)row + 0.5;
            double x = m[0] * across + m[1] * down + m[2], y = m[3] * across + m[4] * down + m[5];
            if (!(x >= 0.0 && x < (double)from.width && y >= 0.0 && y < (double)from.height))
                continue;
            x -= 0.5, y -= 0.5;
            ptrdiff_t left = x < 0.0 ? -1 : (ptrdiff_t)x, top = y < 0.0 ? -1 : (ptrdiff_t)y;
            x -= (double)left, y -= (double)top;
            const Narrow *near = (const Narrow *)spare + (top + BORDER) * step + left + BORDER;
            Wide value;
            if (filter == FILTER_BILINEAR) {
                Wide upper = LINEAR(WIDEN(near[0]), WIDEN(near[1]), x);
                Wide lower = LINEAR(WIDEN(near[step]), WIDEN(near[step + 1]), x);
                value = LINEAR(upper, lower, y);
            } else {
                Wide lines[4];
#pragma GCC unroll 4
                for (int line = 0; line < 4; line++) {
                    const Narrow *tap = near + (line - 1) * step - 1;
                    Wide taps[4] = {WIDEN(tap[0]), WIDEN(tap[1]), WIDEN(tap[2]), WIDEN(tap[3])};
                    lines[line] = CUBIC(taps, x);
                }
                value = CUBIC(lines, y);
            }
            Whole whole = __builtin_convertvector(value, Whole);
            whole = (whole & (whole > 0)) | (whole > 255);
            uint8_t *pixel = to.data + row * to.row_step + column * to.channels;
            pixel[0] = (uint8_t)whole[0];
            if (to.channels == 3) pixel[1] = (uint8_t)whole[1], pixel[2] = (uint8_t)whole[2];
        }
}
DISPATCHED(affine,
           (const Pixels *source, const Pixels *target, float *spare, const double *matrix,
            int filter),
           (source, target, spare, matrix, filter))
