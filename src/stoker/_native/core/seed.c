/* Seeding a sample. _worker/seeding.py has a twin in numpy that gives the same words. */
#include <string.h>

#include "core.h"

enum { TWISTERS = 3, PAIRS = 312 }; /* A Mersenne Twister's state is 624 words of 32 bits. */

typedef struct {
    uint64_t position, key;
    const uint64_t (*tables)[PAIRS];
    uint8_t *words[TWISTERS];
    size_t reset_count;
    struct {
        uint32_t *field;
        size_t value;
    } resets[];
} Seeding;

static uint64_t mix(uint64_t first, uint64_t second) {
    uint64_t bits = (first + 1) * 0x9E3779B97F4A7C15u + second;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
    return bits ^ bits >> 31;
}

static inline void fill(uint8_t *restrict words, const uint64_t *restrict table, uint64_t factor) {
    for (size_t at = 0; at < PAIRS; at++) {
        uint64_t pair = table[at] * factor;
        pair ^= pair >> 32;
        memcpy(words + sizeof pair * at, &pair, sizeof pair);
    }
}

#if HAS_AVX2_KERNELS
/* The same loop, which the compiler vectorises here. */
AVX2 static void fill_avx2(uint8_t *restrict words, const uint64_t *restrict table,
                           uint64_t factor) {
    fill(words, table, factor);
}
#else
#define fill_avx2 fill
#endif

EXPORT void stoker_seed(const Seeding *seeding) {
    const uint64_t factor = mix(seeding->position, seeding->key);
    for (int twister = 0; twister < TWISTERS; twister++)
        (use_avx2 ? fill_avx2 : fill)(seeding->words[twister], seeding->tables[twister], factor);
    for (size_t at = 0; at < seeding->reset_count; at++)
        *seeding->resets[at].field = (uint32_t)seeding->resets[at].value;
}
