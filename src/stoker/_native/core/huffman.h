/* A Huffman decoder for sequential JPEG files, which takes the place of libjpeg's. */
#ifndef STOKER_HUFFMAN_H
#define STOKER_HUFFMAN_H

#include "core.h"

enum { RST0 = 0xD0, BLOCK_SIZE = 64 };

/* Where a file's headers are. Each pointer is to what follows the segment's length. */
typedef struct {
    const uint8_t *frame, *scan;
    const uint8_t *tables[2][4]; /* DC, then AC: 16 counts of codes, followed by their symbols. */
    int restart_interval;
    const uint8_t *data, *end; /* Of the compressed data, and of the file. */
} Headers;

typedef struct Huffman Huffman;

/* For headers that libjpeg has accepted. Only blocks with a column in [left, right) are stored.
   Returns NULL for a file that needs libjpeg's own decoder. Release the result with `free`. */
Huffman *huffman_create(const Headers *headers, int left, int right);

/* Decode the next MCU into zeroed blocks, or skip it if `blocks` is NULL. 0 if it is corrupt. */
int huffman_decode(Huffman *huffman, int16_t *const *blocks);

#endif
