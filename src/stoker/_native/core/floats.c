/* Work on planes of 32-bit floats, with each rounding where torch has it. */
#include <math.h>

#include "core.h"

INLINE void normalize(const float *restrict source, float *restrict target, ptrdiff_t count,
                      float mean, float deviation) {
    for (ptrdiff_t i = 0; i < count; i++) target[i] = (source[i] - mean) / deviation;
}
DISPATCHED(normalize, (const float *source, float *target, ptrdiff_t count, float mean, float deviation),
           (source, target, count, mean, deviation))

/* Each output is a chain of fused multiply-adds, in the order of the kernel's weights. `source`
   is larger than `target` by the kernel's size less one, and `width` is a multiple of STRIP. */
INLINE void convolve(const float *restrict source, float *restrict target, ptrdiff_t height,
                     ptrdiff_t width, const float *restrict kernel, ptrdiff_t down, ptrdiff_t across) {
    enum { STRIP = 64 };
    const ptrdiff_t step = width + across - 1;
    for (ptrdiff_t y = 0; y < height; y++)
        for (ptrdiff_t x = 0; x < width; x += STRIP) {
            float sums[STRIP] = {0};
            for (ptrdiff_t row = 0; row < down; row++)
                for (ptrdiff_t column = 0; column < across; column++) {
                    const float weight = kernel[row * across + column];
                    const float *values = source + (y + row) * step + x + column;
                    if (weight == 0.0f) continue; /* As most of a narrow Gaussian's are. */
                    for (int i = 0; i < STRIP; i++) sums[i] = fmaf(values[i], weight, sums[i]);
                }
            for (int i = 0; i < STRIP; i++) target[y * width + x + i] = sums[i];
        }
}
DISPATCHED(convolve,
           (const float *source, float *target, ptrdiff_t height, ptrdiff_t width, const float *kernel,
            ptrdiff_t down, ptrdiff_t across),
           (source, target, height, width, kernel, down, across))
