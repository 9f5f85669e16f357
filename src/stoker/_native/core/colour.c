/* Changes of colour, each with the arithmetic of Pillow's. Where a value is a float and where it
   is a double decides the last bit. No loop branches, so that the compiler can vectorise it. */
#include "core.h"

INLINE int32_t least(int32_t a, int32_t b) { return a < b ? a : b; }
INLINE int32_t most(int32_t a, int32_t b) { return a > b ? a : b; }

INLINE void grey(const uint8_t *restrict rgb, uint8_t *restrict target, ptrdiff_t count) {
    for (ptrdiff_t i = 0; i < count; i++) {
        uint32_t sum = 19595u * rgb[3 * i] + 38470u * rgb[3 * i + 1] + 7471u * rgb[3 * i + 2];
        target[i] = (uint8_t)((sum + 0x8000) >> 16);
    }
}
DISPATCHED(grey, (const uint8_t *rgb, uint8_t *target, ptrdiff_t count), (rgb, target, count))

/* `alpha` is small enough for every result to fit in 32 bits. */
INLINE void blend(const uint8_t *first, const uint8_t *second, uint8_t *restrict target,
                  ptrdiff_t count, float alpha) {
    for (ptrdiff_t i = 0; i < count; i++) {
        int32_t value = (int32_t)((float)first[i] + alpha * (float)(second[i] - first[i]));
        target[i] = (uint8_t)most(0, least(value, 255));
    }
}
DISPATCHED(blend,
           (const uint8_t *first, const uint8_t *second, uint8_t *target, ptrdiff_t count,
            float alpha),
           (first, second, target, count, alpha))

enum { CHUNK = 256 };
typedef int32_t Planes[3][CHUNK];

INLINE void to_hsv(Planes planes, ptrdiff_t count) {
    for (ptrdiff_t i = 0; i < count; i++) {
        int32_t red = planes[0][i], green = planes[1][i], blue = planes[2][i];
        int32_t top = most(red, most(green, blue)), range = top - least(red, least(green, blue));
        /* The hue starts at the strongest colour, and the other two pull it either way. */
        int32_t start = red == top ? 0 : green == top ? 2 : 4;
        int32_t behind = red == top ? blue : green == top ? red : green;
        int32_t ahead = red + green + blue - top - behind;
        float divisor = (float)most(range, 1);
        float forward = (float)(top - behind) / divisor, back = (float)(top - ahead) / divisor;
        double turns = (double)(float)((double)start + forward - back) / 6.0 + 1.0;
        planes[0][i] = (int32_t)((double)(float)(turns - (int32_t)turns) * 255.0);
        planes[1][i] = (int32_t)((double)((float)range / (float)most(top, 1)) * 255.0);
        planes[2][i] = top;
    }
}

/* `value` if the bit of `sector` is set in `sectors`, and else 0. */
INLINE int32_t in(int32_t sectors, int32_t sector, int32_t value) {
    return value & ((int32_t)((uint32_t)sectors << (31 - sector)) >> 31);
}

INLINE void from_hsv(Planes planes, ptrdiff_t count, int shift) {
    for (ptrdiff_t i = 0; i < count; i++) {
        int32_t sixths = 6 * ((planes[0][i] + shift) & 255), top = planes[2][i];
        int32_t sector = ((sixths + 1) * 257) >> 16; /* sixths / 255 */
        float along = (float)(sixths - 255 * sector) / 255.0f;
        float saturation = (float)planes[1][i] / 255.0f;
        int32_t bottom = (int32_t)((float)top * (1.0f - saturation) + 0.5f);
        int32_t falling = (int32_t)(top * (1.0 - (double)(saturation * along)) + 0.5);
        int32_t rising = (int32_t)(top * (1.0 - saturation * (1.0 - along)) + 0.5);
        /* In each sector one channel moves between the other two. Sector 6 is sector 0. */
        int32_t full = top - bottom, up = rising - bottom, down = falling - bottom;
        planes[0][i] = bottom + in(0x61, sector, full) + in(0x02, sector, down) + in(0x10, sector, up);
        planes[1][i] = bottom + in(0x06, sector, full) + in(0x08, sector, down) + in(0x41, sector, up);
        planes[2][i] = bottom + in(0x18, sector, full) + in(0x20, sector, down) + in(0x04, sector, up);
    }
}

/* To 8-bit HSV and back, with `shift` added to the hue in between. */
INLINE void shift_hue(const uint8_t *restrict rgb, uint8_t *restrict target, ptrdiff_t count,
                      int shift) {
    Planes planes;
    for (; count > 0; count -= CHUNK) {
        ptrdiff_t size = count < CHUNK ? count : CHUNK;
        for (ptrdiff_t i = 0; i < size; i++)
            for (int channel = 0; channel < 3; channel++) planes[channel][i] = rgb[3 * i + channel];
        to_hsv(planes, size);
        from_hsv(planes, size, shift);
        for (ptrdiff_t i = 0; i < size; i++)
            for (int channel = 0; channel < 3; channel++)
                target[3 * i + channel] = (uint8_t)planes[channel][i];
        rgb += 3 * size, target += 3 * size;
    }
}
DISPATCHED(shift_hue, (const uint8_t *rgb, uint8_t *target, ptrdiff_t count, int shift),
           (rgb, target, count, shift))

/* Add to the 256 counts of each channel. */
void stoker_histogram(const Pixels *source, int64_t *counts) {
    const uint8_t *pixel = source->data, *end = pixel + source->height * source->width * source->channels;
    if (source->channels == 1)
        for (; pixel < end; pixel++) counts[*pixel]++;
    else
        for (; pixel < end; pixel += 3)
            counts[pixel[0]]++, counts[256 + pixel[1]]++, counts[512 + pixel[2]]++;
}
