/* Most of a JPEG decoder's time goes to mispredicted branches between Huffman symbols. This one
   reads up to two symbols a look-up with no branch, and gives up on any corrupt data. */
#include "huffman.h"

#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum { INDEX_BITS = 11, LONGEST_CODE = 16, MOST_BLOCKS = 10, MOST_CHANNELS = 3 };
enum { LAST = BLOCK_SIZE - 1, END_OF_BLOCK = 128, INVALID = 255 };
/* An MCU is checked for overrunning the data only once it is read: 31 bits a coefficient at most. */
enum { PADDING = MOST_BLOCKS * BLOCK_SIZE * 4 + 8 };

/* One symbol, or two in a row. A lone symbol fills the fields of both. */
typedef struct {
    uint8_t bits, first_bits; /* Up to the end of each value. */
    uint8_t size, first_size; /* Of each value, in bits. */
    uint8_t step, first_step; /* To each value's place in the block. */
    uint8_t advance;          /* As `step`, or END_OF_BLOCK. */
    uint8_t first_code;       /* The length of the first symbol's code. */
} Entry;

typedef struct {
    const uint8_t *definition;
    Entry entries[1 << INDEX_BITS];
} Table;

struct Huffman {
    const uint8_t *input, *input_end;
    size_t position, limit; /* In bits of `data`. */
    int restart_interval, until_restart, restarts;
    int column, columns, first_kept, last_kept; /* In MCUs. */
    int blocks;
    uint8_t channels[MOST_BLOCKS];
    unsigned previous_dc[MOST_CHANNELS];
    const Table *dc[MOST_CHANNELS], *ac[MOST_CHANNELS];
    Table tables[2 * MOST_CHANNELS];
    uint8_t data[]; /* The input without its stuffed bytes and markers. */
};

/* Where each coefficient of the zigzag order lies in a block. */
static const uint8_t PLACES[BLOCK_SIZE] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};
static const Entry NO_ENTRY = {0, 0, 0, 0, INVALID, INVALID, INVALID, INVALID};

/* A symbol is a run of zeros and a value's size. With no size, a run below 15 ends the block. */
static Entry lone_entry(int code_length, int symbol) {
    const int run = symbol >> 4, ends = !(symbol & 15) && run < 15;
    const uint8_t size = symbol & 15, bits = (uint8_t)(code_length + size);
    const uint8_t step = (uint8_t)(ends ? 1 : run + 1), advance = ends ? END_OF_BLOCK : step;
    return (Entry){bits, bits, size, size, step, step, advance, (uint8_t)code_length};
}

/* The symbol at the top of `window`, found without the table's entries. */
static Entry search(const Table *table, uint64_t window) {
    const uint8_t *counts = table->definition, *symbols = counts + LONGEST_CODE;
    uint64_t first_code = 0;
    for (int length = 1; length <= LONGEST_CODE; length++) {
        const uint64_t offset = (window >> (64 - length)) - first_code, count = counts[length - 1];
        if (offset < count) return lone_entry(length, symbols[offset]);
        symbols += count;
        first_code = (first_code + count) << 1;
    }
    return NO_ENTRY;
}

static void fill(Table *table, const uint8_t *definition, int in_pairs) {
    const uint8_t *symbol = definition + LONGEST_CODE;
    const size_t count = 1 << INDEX_BITS;
    Entry lone[1 << INDEX_BITS], *entries = in_pairs ? lone : table->entries;
    size_t at = 0;
    table->definition = definition;
    for (int length = 1; length <= INDEX_BITS; length++)
        for (int n = 0; n < definition[length - 1] && at < count; n++) {
            const Entry entry = lone_entry(length, *symbol++);
            for (size_t stop = at + (count >> length); at < stop; at++) entries[at] = entry;
        }
    while (at < count) entries[at++] = NO_ENTRY;
    for (at = 0; in_pairs && at < count; at++) {
        Entry entry = lone[at];
        const Entry next = lone[(at << entry.bits) % count];
        if (entry.advance < END_OF_BLOCK && entry.bits + next.first_code <= INDEX_BITS) {
            entry.bits = (uint8_t)(entry.bits + next.bits);
            entry.size = next.size;
            entry.advance = (uint8_t)(entry.step + next.advance);
            entry.step = (uint8_t)(entry.step + next.step);
        }
        table->entries[at] = entry;
    }
}

/* The table for a definition, filled at most once. */
static const Table *table_for(Huffman *huffman, const uint8_t *definition, int in_pairs) {
    Table *table = huffman->tables;
    while (table->definition && table->definition != definition) table++;
    if (!table->definition) fill(table, definition, in_pairs);
    return table;
}

/* Copy the input up to its next marker. */
static void read_interval(Huffman *huffman) {
    const uint8_t *from = huffman->input, *end = huffman->input_end, *found;
    uint8_t *to = huffman->data + huffman->limit / 8;
    while (end - from > 1 && (found = memchr(from, 0xFF, (size_t)(end - from - 1)))) {
        const int is_stuffed = !found[1];
        memcpy(to, from, (size_t)(found - from + is_stuffed));
        to += found - from + is_stuffed;
        from = found + 2 * is_stuffed;
        if (!is_stuffed) break;
    }
    huffman->input = from;
    huffman->position = huffman->limit;
    huffman->limit = 8 * (size_t)(to - huffman->data);
    huffman->until_restart = huffman->restart_interval;
    memset(huffman->previous_dc, 0, sizeof huffman->previous_dc);
    memset(to, 0, PADDING);
}

static int restart(Huffman *huffman) {
    const uint8_t *marker = huffman->input;
    if (huffman->limit - huffman->position >= 8 || huffman->input_end - marker < 2) return 0;
    if (marker[0] != 0xFF || marker[1] != RST0 + huffman->restarts++ % 8) return 0;
    huffman->input += 2;
    read_interval(huffman);
    return 1;
}

Huffman *huffman_create(const Headers *headers, int left, int right) {
    const uint8_t *frame = headers->frame;
    const int width = frame[3] << 8 | frame[4], channels = frame[5];
    int mcu_width = 8;
    Huffman *huffman = malloc(sizeof(Huffman) + (size_t)(headers->end - headers->data) + PADDING);
    if (!huffman) return NULL;
    memset(huffman, 0, offsetof(Huffman, tables));
    for (int n = 0; n < 2 * MOST_CHANNELS; n++) huffman->tables[n].definition = NULL;
    for (int channel = 0; channel < channels; channel++) {
        const uint8_t *in_frame = frame + 6 + 3 * channel, *in_scan = headers->scan + 1 + 2 * channel;
        const uint8_t *dc = headers->tables[0][in_scan[1] >> 4 & 3];
        const uint8_t *ac = headers->tables[1][in_scan[1] & 3];
        const int across = channels > 1 ? in_frame[1] >> 4 : 1;
        const int blocks = channels > 1 ? across * (in_frame[1] & 15) : 1;
        if (!dc || !ac || in_frame[0] != in_scan[0] || channel >= MOST_CHANNELS ||
            huffman->blocks + blocks > MOST_BLOCKS) {
            free(huffman);
            return NULL;
        }
        huffman->dc[channel] = table_for(huffman, dc, 0);
        huffman->ac[channel] = table_for(huffman, ac, 1);
        memset(huffman->channels + huffman->blocks, channel, (size_t)blocks);
        huffman->blocks += blocks;
        if (8 * across > mcu_width) mcu_width = 8 * across;
    }
    huffman->columns = (width + mcu_width - 1) / mcu_width;
    huffman->first_kept = left / mcu_width;
    huffman->last_kept = (right - 1) / mcu_width;
    huffman->restart_interval = headers->restart_interval;
    huffman->input = headers->data;
    huffman->input_end = headers->end;
    read_interval(huffman);
    return huffman;
}

/* At least 57 bits from `position` on, at the top of the result. */
INLINE uint64_t window_at(const uint8_t *data, size_t position) {
    uint64_t window;
    memcpy(&window, data + position / 8, sizeof window);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    window = __builtin_bswap64(window);
#endif
    return window << position % 8;
}

/* The value of `size` bits that ends `bits` into the window. A leading 0 makes it negative. */
INLINE int value_in(uint64_t window, unsigned bits, unsigned size) {
    const int mask = (1 << size) - 1, value = (int)(window >> (-bits & 63)) & mask;
    return value - (mask & (2 * value - mask) >> 31);
}

INLINE int decode_blocks(Huffman *huffman, int16_t *const *blocks, int keeps) {
    const uint8_t *data = huffman->data;
    size_t position = huffman->position;
    uint64_t window = window_at(data, position);
    /* Taken from the bits that are left, so that a look-up need not wait for the next window. */
    size_t index = (size_t)(window >> (64 - INDEX_BITS));
    for (int n = 0; n < huffman->blocks; n++) {
        const int channel = huffman->channels[n];
        const Table *table = huffman->dc[channel];
        int16_t *block = keeps ? blocks[n] : NULL;
        const Entry *entry = &table->entries[index];
        Entry found;
        unsigned at = 0, bits;
        if (entry->step == INVALID) {
            found = search(table, window), entry = &found;
            if (found.step == INVALID) return 0;
        }
        bits = entry->bits;
        huffman->previous_dc[channel] += (unsigned)value_in(window, bits, entry->size);
        if (keeps) block[0] = (int16_t)huffman->previous_dc[channel];
        table = huffman->ac[channel];
        for (;;) {
            index = (size_t)(window << bits >> (64 - INDEX_BITS));
            window = window_at(data, position += bits);
            if (at >= LAST) break;
            entry = &table->entries[index];
            /* A long code, or a pair whose first symbol fills the block. */
            if (__builtin_expect(at + entry->step > LAST, 0)) {
                found = search(table, window), entry = &found;
                if (at + found.step > LAST) return 0;
            }
            bits = entry->bits;
            if (keeps) {
                const int first = value_in(window, entry->first_bits, entry->first_size);
                block[PLACES[at + entry->first_step]] = (int16_t)first;
                block[PLACES[at + entry->step]] = (int16_t)value_in(window, bits, entry->size);
            }
            at += entry->advance;
        }
    }
    huffman->position = position;
    return position <= huffman->limit;
}

#if HAS_AVX2_KERNELS
AVX2 static int decode_avx2(Huffman *huffman, int16_t *const *blocks) {
    return blocks ? decode_blocks(huffman, blocks, 1) : decode_blocks(huffman, NULL, 0);
}
#endif

int huffman_decode(Huffman *huffman, int16_t *const *blocks) {
    if (huffman->restart_interval) {
        if (!huffman->until_restart && !restart(huffman)) return 0;
        huffman->until_restart--;
    }
    if (huffman->column < huffman->first_kept || huffman->column > huffman->last_kept) blocks = NULL;
    if (++huffman->column == huffman->columns) huffman->column = 0;
#if HAS_AVX2_KERNELS
    if (use_avx2) return decode_avx2(huffman, blocks);
#endif
    return blocks ? decode_blocks(huffman, blocks, 1) : decode_blocks(huffman, NULL, 0);
}
