/* zlib's CRC-32. Strings are hashed with tables. A shard's checksum uses carry-less multiplication, or where the CPU
 * lacks that, zlib itself. */
#include "codec.h"

#define POLYNOMIAL 0xedb88320u

static uint32_t tables[8][256]; /* the CRC of a byte that so many zero bytes follow */

static uint32_t shifted(uint32_t crc, int bits) {
    while (bits--) crc = crc >> 1 ^ (crc & 1 ? POLYNOMIAL : 0);
    return crc;
}

static void fill_tables(void) {
    for (int n = 0; n < 8; n++)
        for (uint32_t byte = 0; byte < 256; byte++) tables[n][byte] = shifted(byte, 8 * (n + 1));
}

static uint32_t by_table(uint32_t crc, const uint8_t *data, size_t size) {
    for (; size >= 8; data += 8, size -= 8) {
        uint64_t word = load64(data) ^ crc;
        crc = 0;
        for (int n = 0; n < 8; n++) crc ^= tables[7 - n][word >> 8 * n & 0xff];
    }
    for (; size; data++, size--) crc = crc >> 8 ^ tables[0][(crc ^ *data) & 0xff];
    return crc;
}

uint32_t short_crc32(const uint8_t *data, size_t size) { return ~by_table(~0u, data, size); }

#if defined(X86_DISPATCH)
#include <immintrin.h>
#define FOLDING __attribute__((target("pclmul")))
enum { LANES = 8, STRIDE = 16 * LANES };

static uint64_t over_stride[2], over_lane[2];

static void fill_fold(uint64_t factors[2], int bytes) { /* x to these two powers */
    factors[0] = shifted(0x80000000u, 8 * bytes + 31);
    factors[1] = shifted(0x80000000u, 8 * bytes - 33);
}

bool prepare_crc32(void) {
    fill_tables();
    fill_fold(over_stride, STRIDE);
    fill_fold(over_lane, 16);
    return __builtin_cpu_supports("pclmul");
}

INLINE __m128i load128(const void *data) { return _mm_loadu_si128(data); }

FOLDING INLINE __m128i fold(__m128i x, __m128i by, __m128i onto) {
    return _mm_xor_si128(_mm_xor_si128(_mm_clmulepi64_si128(x, by, 0), onto), _mm_clmulepi64_si128(x, by, 0x11));
}

FOLDING uint32_t extend_crc32(uint32_t crc, const uint8_t *data, size_t size) {
    if (size < STRIDE) return ~by_table(~crc, data, size);
    __m128i x[LANES], far = load128(over_stride), near = load128(over_lane);
    for (int n = 0; n < LANES; n++) x[n] = load128(data + 16 * n);
    x[0] = _mm_xor_si128(x[0], _mm_cvtsi32_si128((int)~crc));
    for (data += STRIDE, size -= STRIDE; size >= STRIDE; data += STRIDE, size -= STRIDE)
        for (int n = 0; n < LANES; n++) x[n] = fold(x[n], far, load128(data + 16 * n));
    for (int n = 1; n < LANES; n++) x[0] = fold(x[0], near, x[n]);
    for (; size >= 16; data += 16, size -= 16) x[0] = fold(x[0], near, load128(data));
    uint8_t folded[16];
    _mm_storeu_si128((__m128i *)folded, x[0]);
    return ~by_table(by_table(0, folded, 16), data, size);
}
#else
bool prepare_crc32(void) { return fill_tables(), false; }
uint32_t extend_crc32(uint32_t crc, const uint8_t *data, size_t size) { abort(); }
#endif
