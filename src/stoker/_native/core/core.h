/* The native core's interface. Python calls it through ctypes, which releases the GIL. */
#ifndef STOKER_CORE_H
#define STOKER_CORE_H

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

#if defined(__x86_64__) && defined(__GNUC__)
#define HAS_AVX2_KERNELS 1
#define AVX2 __attribute__((target("avx2,bmi2,fma")))
#include <immintrin.h>
#else
#define HAS_AVX2_KERNELS 0
#endif

/* Whether the AVX2 kernels are in use. Each has a plain twin that gives the same bytes. */
extern int use_avx2;

#define INLINE static inline __attribute__((always_inline))

/* Define stoker_NAME from the inline function NAME, which the compiler vectorises once for each
   kind of processor. */
#if HAS_AVX2_KERNELS
#define DISPATCHED(name, parameters, arguments)                \
    AVX2 static void name##_avx2 parameters { name arguments; } \
    void stoker_##name parameters {                            \
        if (use_avx2) name##_avx2 arguments;                   \
        else name arguments;                                   \
    }
#else
#define DISPATCHED(name, parameters, arguments) \
    void stoker_##name parameters { name arguments; }
#endif

/* A view of 8-bit pixels. Steps are in bytes, and may be negative or zero. */
typedef struct {
    uint8_t *data;
    ptrdiff_t height, width, channels;
    ptrdiff_t row_step, pixel_step, channel_step;
} Pixels;

/* Use AVX2 if `wanted` and the processor has it. Returns whether it is used. */
EXPORT int stoker_dispatch(int wanted);

/* jpeg.c. Each returns a negative number for a file that must be left to Pillow. */
enum { JPEG_DAMAGED = -1, JPEG_UNUSUAL = -2 };
EXPORT int stoker_jpeg_bind(void *const *functions);
EXPORT int stoker_jpeg_inspect(const uint8_t *data, size_t size, int width, int height,
                               int channels);
EXPORT int stoker_jpeg_decode(const uint8_t *data, size_t size, int left, int top, int right,
                              const Pixels *target);

/* resize.c */
enum { FILTER_LANCZOS = 1, FILTER_BILINEAR = 2, FILTER_BICUBIC = 3, FILTER_BOX = 4 };
typedef struct {
    double origin, scale;    /* Where output 0 begins in the input, and each output's extent. */
    ptrdiff_t input_size;    /* Of the whole input, */
    ptrdiff_t input_first;   /* which the source view holds from here on. */
    ptrdiff_t output_first;  /* Likewise for the target view. */
    ptrdiff_t short_outputs; /* For torch's 16-bit weights, the size of the whole output. Else 0. */
} Axis;
EXPORT int stoker_resize(const Pixels *source, const Pixels *target, int filter, int vertical,
                         const Axis *axis);

/* png.c */
EXPORT int stoker_png_unfilter(const Pixels *source, const Pixels *target, const uint8_t *order);

/* reduce.c */
EXPORT void stoker_reduce(const Pixels *source, uint8_t *target, uint32_t *sums, int across,
                          int down);

/* floats.c */
EXPORT void stoker_normalize(const float *source, float *target, ptrdiff_t count, float mean,
                             float deviation);
EXPORT void stoker_convolve(const float *source, float *target, ptrdiff_t height, ptrdiff_t width,
                            const float *kernel, ptrdiff_t down, ptrdiff_t across);

/* watch.c. Python keeps the GIL for this call. It passes its own functions, so that the core needs
   none of its headers. */
typedef struct {
    void *(*item_of)(void *dictionary, void *key);
    void *(*code_of)(void *function);
    ptrdiff_t functions, versions, entries;
    /* Each function and its code. Then the address of each dictionary's version, and the last one
       at which all was well. Then each entry's dictionary, key, and value or NULL. */
    void *objects[];
} Snapshot;
EXPORT int stoker_is_unchanged(Snapshot *snapshot);

/* copy.c */
EXPORT void stoker_look_up(const Pixels *source, const void *tables, int item_size, int planar,
                           void *target);
EXPORT void stoker_pack(const Pixels *source, uint8_t *target);

/* colour.c, blur.c and affine.c take dense pixels. `count` is the number of outputs. */
EXPORT void stoker_grey(const uint8_t *rgb, uint8_t *target, ptrdiff_t count);
EXPORT void stoker_blend(const uint8_t *first, const uint8_t *second, uint8_t *target,
                         ptrdiff_t count, float alpha);
EXPORT void stoker_shift_hue(const uint8_t *rgb, uint8_t *target, ptrdiff_t count, int shift);
EXPORT void stoker_histogram(const Pixels *source, int64_t *counts);
EXPORT void stoker_blur(const Pixels *source, uint8_t *target, uint8_t *spare, float sigma);
EXPORT void stoker_smooth(const Pixels *source, uint8_t *target);
EXPORT void stoker_affine(const Pixels *source, const Pixels *target, float *spare,
                          const double *matrix, int filter);

#endif
