/* The one way to read untrusted bytes: a cursor that compares each request with what remains. */
#ifndef SHARDSTREAM_CURSOR_H
#define SHARDSTREAM_CURSOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the C codec needs a little-endian machine"
#endif

#if defined(__GNUC__)
#define INLINE static inline __attribute__((always_inline))
#define LIKELY(x) __builtin_expect(!!(x), 1)
#define PREFETCH(p) __builtin_prefetch(p)
#define lowest_bit(x) ((unsigned)__builtin_ctzll(x))
#define highest_bit(x) (63u - (unsigned)__builtin_clzll(x))
#else
#include <intrin.h>
#define INLINE static __forceinline
#define LIKELY(x) (x)
#define PREFETCH(p) ((void)(p))
INLINE unsigned lowest_bit(uint64_t x) { unsigned long at; _BitScanForward64(&at, x); return at; }
INLINE unsigned highest_bit(uint64_t x) { unsigned long at; _BitScanReverse64(&at, x); return at; }
#endif

#if defined(__GNUC__) && defined(__x86_64__)
#define X86_DISPATCH 1
#endif

#define CONTINUATION_BITS 0x8080808080808080ull

/* Protobuf tags: a field's number and its wire type. */
#define DELIMITED(number) ((uint32_t)(number) << 3 | 2)
enum { VARINT_1 = 1 << 3, FIXED32_1 = 1 << 3 | 5 };

typedef struct {
    const uint8_t *at, *end;
} Cursor;

INLINE uint32_t load32(const void *p) { uint32_t x; memcpy(&x, p, 4); return x; }
INLINE uint64_t load64(const void *p) { uint64_t x; memcpy(&x, p, 8); return x; }
INLINE size_t remaining(Cursor c) { return (size_t)(c.end - c.at); }

INLINE bool take(Cursor *c, uint64_t size, Cursor *part) {
    if (size > remaining(*c)) return false;
    part->at = c->at;
    c->at += size;
    part->end = c->at;
    return true;
}

INLINE bool take_varint(Cursor *c, unsigned max_bytes, uint64_t *value) {
    if (LIKELY(c->at < c->end && *c->at < 0x80)) {
        *value = *c->at++;
        return true;
    }
    uint64_t sum = 0;
    for (unsigned n = 0; n < max_bytes && c->at < c->end; n++) {
        uint8_t byte = *c->at++;
        sum |= (uint64_t)(byte & 0x7f) << 7 * n;
        if (byte < 0x80) {
            *value = sum;
            return true;
        }
    }
    return false;
}

/* A length, and then that many bytes. */
INLINE bool take_delimited(Cursor *c, Cursor *body) {
    uint64_t size;
    return take_varint(c, 5, &size) && take(c, size, body);
}

/* A length-delimited field numbered from 1 to `highest`. Any other field does not belong in an Example. */
INLINE bool take_field(Cursor *c, unsigned highest, unsigned *number, Cursor *body) {
    uint64_t tag;
    if (!take_varint(c, 5, &tag) || (tag & 7) != 2 || (tag >> 3) - 1 >= highest) return false;
    *number = (unsigned)(tag >> 3);
    return take_delimited(c, body);
}

#endif
