/* Decoding a part of a JPEG file, with the very libjpeg-turbo that Pillow has loaded. */
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"
#include "huffman.h"

/* The leading fields of libjpeg's two structures, which all its versions share. */
typedef struct Decoder Decoder;
typedef struct {
    void (*fail)(Decoder *);
    void (*report)(Decoder *, int level);
    void *other_methods[3];
    int message;
    int arguments[20];
    char rest[256];
} Errors;

/* What the functions that libjpeg calls back need. */
typedef struct {
    jmp_buf escape;
    Huffman *volatile huffman;
} Client;

struct Decoder {
    Errors *errors;
    void *memory, *progress;
    Client *client; /* The field that libjpeg leaves to its caller. */
    int is_decoder, state;
    void *source;
    unsigned width, height;
    int channels;
    double rest[256];
};

/* A decoder ends with pointers to its stages. This is the fifth from the end. */
typedef struct {
    void (*start)(Decoder *);
    int (*decode_mcu)(Decoder *, int16_t *const *blocks);
} EntropyStage;

/* In the order in which `stoker_jpeg_bind` is given them. */
static struct {
    Errors *(*std_error)(Errors *);
    void (*create)(Decoder *, int version, size_t size);
    void (*destroy)(Decoder *);
    void (*mem_src)(Decoder *, const uint8_t *, unsigned long);
    int (*read_header)(Decoder *, int);
    int (*start)(Decoder *);
    void (*crop_scanline)(Decoder *, unsigned *left, unsigned *width);
    unsigned (*skip_scanlines)(Decoder *, unsigned);
    unsigned (*read_scanlines)(Decoder *, uint8_t **, unsigned);
} jpeg;
static int library_version;
static size_t decoder_size;

enum { SOF0 = 0xC0, SOF1, DHT = 0xC4, SOF15 = 0xCF, RST7 = 0xD7, SOI, EOI, SOS, DRI = 0xDD };
enum { ROWS_AT_ONCE = 16 };

static void fail(Decoder *decoder) { longjmp(decoder->client->escape, 1); }

/* A negative level is a warning of corrupt data, from which a part may not recover as the whole
   does. */
static void report(Decoder *decoder, int level) {
    if (level < 0) fail(decoder);
}

/* Run `action` on a new decoder. If libjpeg gives up, the result is JPEG_DAMAGED. */
static int with_decoder(Errors *errors, int (*action)(Decoder *, const void *), const void *job) {
    Decoder decoder;
    Client client;
    volatile int result = JPEG_DAMAGED;
    decoder.memory = NULL;
    decoder.client = &client;
    client.huffman = NULL;
    decoder.errors = jpeg.std_error(errors);
    errors->fail = fail;
    errors->report = report;
    if (!setjmp(client.escape)) {
        jpeg.create(&decoder, library_version, decoder_size);
        result = action(&decoder, job);
    }
    jpeg.destroy(&decoder);
    free(client.huffman);
    return result;
}

static int do_nothing(Decoder *decoder, const void *job) {
    (void)decoder, (void)job;
    return 0;
}

int stoker_jpeg_bind(void *const *functions) {
    Errors errors;
    memcpy(&jpeg, functions, sizeof jpeg);
    /* libjpeg refuses a wrong version, then a wrong size, and each time names the right one. */
    library_version = 0, decoder_size = 0;
    if (!with_decoder(&errors, do_nothing, NULL)) return JPEG_UNUSUAL;
    library_version = errors.arguments[0];
    if (!with_decoder(&errors, do_nothing, NULL)) return JPEG_UNUSUAL;
    decoder_size = (size_t)errors.arguments[0];
    return decoder_size <= sizeof(Decoder) ? with_decoder(&errors, do_nothing, NULL) : JPEG_UNUSUAL;
}

static void note_tables(Headers *headers, const uint8_t *at, const uint8_t *end) {
    while (end - at > 16) {
        ptrdiff_t length = 17;
        for (int n = 1; n <= 16; n++) length += at[n];
        if (length > end - at) return;
        headers->tables[*at >> 4 & 1][*at & 3] = at + 1;
        at += length;
    }
}

/* 0 if the file is one Huffman-coded scan of all channels. */
static int find_headers(Headers *headers, const uint8_t *data, size_t size, int channels) {
    size_t at = 2;
    memset(headers, 0, sizeof *headers);
    while (at + 5 <= size && data[at] == 0xFF) {
        int marker = data[at + 1];
        size_t length = (size_t)data[at + 2] << 8 | data[at + 3];
        const uint8_t *body = data + at + 4;
        if (marker == 0xFF) { /* Padding. */
            at++;
            continue;
        }
        if (marker < SOF0 || (marker >= RST0 && marker <= EOI) || length < 2) break;
        if (marker > SOF1 && marker <= SOF15 && marker != DHT) return JPEG_UNUSUAL;
        if (marker == SOS && *body != channels) return JPEG_UNUSUAL;
        at += 2 + length;
        if (at > size) break;
        if (marker <= SOF1 && length == 8 + 3 * (size_t)channels) headers->frame = body;
        if (marker == DHT) note_tables(headers, body, data + at);
        if (marker == DRI && length == 4) headers->restart_interval = body[0] << 8 | body[1];
        if (marker == SOS) {
            headers->scan = body, headers->data = data + at, headers->end = data + size;
            return headers->frame ? 0 : JPEG_DAMAGED;
        }
    }
    return JPEG_DAMAGED;
}

/* The place just past the first marker from `at` on, restarts aside, if that ends the image; else
   NULL. Within a scan libjpeg only warns, so Pillow raises no error for such a file. */
static const uint8_t *proper_end(const uint8_t *at, const uint8_t *end) {
    while (at < end && (at = memchr(at, 0xFF, (size_t)(end - at))) && ++at < end) {
        if (*at == 0) continue;
        while (*at == 0xFF && at + 1 < end) at++;
        if (*at < RST0 || *at > RST7) return *at == EOI ? at + 1 : NULL;
    }
    return NULL;
}

typedef struct {
    const uint8_t *data;
    size_t size;
    int left, top, right, bottom, channels;
    const Pixels *target;
} Job;

static int read_header(Decoder *decoder, const Job *job) {
    jpeg.mem_src(decoder, job->data, (unsigned long)job->size);
    jpeg.read_header(decoder, 1);
    return decoder->channels == job->channels && (unsigned)job->right <= decoder->width &&
           (unsigned)job->bottom <= decoder->height;
}

static int check_tables(Decoder *decoder, const void *argument) {
    const Job *job = argument;
    if (!read_header(decoder, job) || decoder->width != (unsigned)job->right ||
        decoder->height != (unsigned)job->bottom)
        return JPEG_DAMAGED;
    jpeg.start(decoder);
    return 0;
}

/* The number of bytes after the image's end, if Pillow would decode the file without an error, to
   an image of this shape. */
int stoker_jpeg_inspect(const uint8_t *data, size_t size, int width, int height, int channels) {
    Errors errors;
    Job job = {data, size, 0, 0, width, height, channels, NULL};
    Headers headers;
    int fault = find_headers(&headers, data, size, channels);
    if (fault) return fault;
    const uint8_t *end = proper_end(headers.data, headers.end);
    if (!end) return JPEG_DAMAGED;
    fault = with_decoder(&errors, check_tables, &job);
    return fault ? fault : (int)(headers.end - end);
}

static int decode_mcu(Decoder *decoder, int16_t *const *blocks) {
    if (!huffman_decode(decoder->client->huffman, blocks)) fail(decoder);
    return 1;
}

static void replace_entropy_stage(Decoder *decoder, const Job *job, int left, int right) {
    Headers headers;
    EntropyStage *stage;
    if (find_headers(&headers, job->data, job->size, job->channels)) return;
    decoder->client->huffman = huffman_create(&headers, left, right);
    memcpy(&stage, (char *)decoder + decoder_size - 5 * sizeof stage, sizeof stage);
    if (decoder->client->huffman) stage->decode_mcu = decode_mcu;
}

static int decode(Decoder *decoder, const void *argument) {
    const Job *job = argument;
    const Pixels *target = job->target;
    unsigned left = (unsigned)job->left, width = (unsigned)(job->right - job->left);
    if (!read_header(decoder, job)) return JPEG_DAMAGED;
    jpeg.start(decoder);
    jpeg.crop_scanline(decoder, &left, &width);
    if ((ptrdiff_t)width > target->width) return JPEG_UNUSUAL;
    replace_entropy_stage(decoder, job, (int)left, (int)(left + width));
    if (job->top) jpeg.skip_scanlines(decoder, (unsigned)job->top);
    for (ptrdiff_t done = 0; done < target->height;) {
        uint8_t *rows[ROWS_AT_ONCE];
        unsigned count = 0;
        for (; count < ROWS_AT_ONCE && done + count < target->height; count++)
            rows[count] = target->data + (done + count) * target->row_step;
        count = jpeg.read_scanlines(decoder, rows, count);
        if (!count) return JPEG_DAMAGED;
        done += count;
    }
    return (int)left;
}

/* Fill `target` with the rows from `top` on. They begin at a block's edge, at most 31 columns
   before `left`; the result is that column. */
int stoker_jpeg_decode(const uint8_t *data, size_t size, int left, int top, int right,
                       const Pixels *target) {
    Errors errors;
    Job job = {data, size, left, top, right, top + (int)target->height, (int)target->channels,
               target};
    return with_decoder(&errors, decode, &job);
}
