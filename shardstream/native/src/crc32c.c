/* CRC-32C, with the CPU's instruction where there is one and with tables elsewhere. */
#include "codec.h"

#if defined(X86_DISPATCH)
#include <immintrin.h>
#define SPECIAL __attribute__((target("sse4.2")))
#define HAS_SPECIAL() __builtin_cpu_supports("sse4.2")
#define STEP8(crc, word) _mm_crc32_u64(crc, word)
#define STEP1(crc, byte) _mm_crc32_u8((uint32_t)(crc), byte)
#elif defined(__aarch64__) && defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define SPECIAL
#define HAS_SPECIAL() true
#define STEP8(crc, word) __crc32cd((uint32_t)(crc), word)
#define STEP1(crc, byte) __crc32cb((uint32_t)(crc), byte)
#elif defined(__aarch64__) && defined(__linux__) && defined(__GNUC__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define SPECIAL __attribute__((target("+crc")))
#define HAS_SPECIAL() (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define STEP8(crc, word) __crc32cd((uint32_t)(crc), word)
#define STEP1(crc, byte) __crc32cb((uint32_t)(crc), byte)
#endif

#define POLYNOMIAL 0x82f63b78u

static uint32_t slices[8][256];

static uint32_t crc_by_table(uint32_t crc, const uint8_t *data, size_t size) {
    for (; size >= 8; data += 8, size -= 8) {
        uint64_t word = load64(data) ^ crc;
        crc = 0;
        for (int n = 0; n < 8; n++) crc ^= slices[7 - n][word >> 8 * n & 0xff];
    }
    for (; size; data++, size--) crc = crc >> 8 ^ slices[0][(crc ^ *data) & 0xff];
    return crc;
}

static void fill_slices(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? POLYNOMIAL : 0);
        slices[0][byte] = crc;
    }
    for (int n = 1; n < 8; n++)
        for (int byte = 0; byte < 256; byte++)
            slices[n][byte] = slices[n - 1][byte] >> 8 ^ slices[0][slices[n - 1][byte] & 0xff];
}

#ifdef SPECIAL
/* The instruction takes three cycles and can start every cycle, so three lanes run side by side. They are joined with
 * tables that advance a CRC over one lane's length of zeros. */
enum { LONG_LANE = 2048, SHORT_LANE = 128 };
typedef uint32_t Advance[4][256];
static Advance over_long, over_short;

static void fill_advance(Advance table, size_t lane) {
    static const uint8_t zeros[LONG_LANE];
    for (int n = 0; n < 4; n++)
        for (uint32_t byte = 1; byte < 256; byte++) {
            uint32_t rest = byte & (byte - 1);
            table[n][byte] = rest ? table[n][rest] ^ table[n][byte ^ rest] : crc_by_table(byte << 8 * n, zeros, lane);
        }
}

INLINE uint32_t advance(Advance table, uint64_t crc) {
    return table[0][crc & 0xff] ^ table[1][crc >> 8 & 0xff] ^ table[2][crc >> 16 & 0xff] ^ table[3][crc >> 24 & 0xff];
}

SPECIAL INLINE uint64_t three_lanes(uint64_t a, const uint8_t *data, size_t lane, Advance table) {
    uint64_t b = 0, c = 0;
    for (size_t at = 0; at < lane; at += 8) {
        a = STEP8(a, load64(data + at));
        b = STEP8(b, load64(data + lane + at));
        c = STEP8(c, load64(data + 2 * lane + at));
    }
    return advance(table, advance(table, a) ^ b) ^ c;
}

SPECIAL static uint32_t crc_by_instruction(uint32_t start, const uint8_t *data, size_t size) {
    uint64_t crc = start;
    for (; size >= 3 * LONG_LANE; data += 3 * LONG_LANE, size -= 3 * LONG_LANE)
        crc = three_lanes(crc, data, LONG_LANE, over_long);
    for (; size >= 3 * SHORT_LANE; data += 3 * SHORT_LANE, size -= 3 * SHORT_LANE)
        crc = three_lanes(crc, data, SHORT_LANE, over_short);
    for (; size >= 8; data += 8, size -= 8) crc = STEP8(crc, load64(data));
    for (; size; data++, size--) crc = STEP1(crc, *data);
    return (uint32_t)crc;
}
#endif

#if defined(X86_DISPATCH) && (__GNUC__ >= 9 || __clang_major__ >= 9)
/* Carry-less multiplication folds 256 bytes onto the next 256 without changing the CRC, at several times the speed. */
#define FOLDING __attribute__((target("avx512f,vpclmulqdq,sse4.2")))
static uint64_t over_256[2], over_64[2];

static void fill_fold(uint64_t factors[2], int bytes) { /* x to the powers 8 * bytes + 31 and 8 * bytes - 33 */
    uint32_t power = 0x80000000u;
    for (int n = 1; n <= 8 * bytes + 31; n++) {
        power = power >> 1 ^ (power & 1 ? POLYNOMIAL : 0);
        if (n == 8 * bytes - 33) factors[1] = power;
    }
    factors[0] = power;
}

FOLDING INLINE __m512i fold(__m512i x, const uint64_t factors[2], __m512i onto) {
    __m512i by = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)factors));
    return _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(x, by, 0), _mm512_clmulepi64_epi128(x, by, 0x11), onto, 0x96);
}

FOLDING static uint32_t crc_by_folding(uint32_t start, const uint8_t *data, size_t size) {
    if (size < 1024) return crc_by_instruction(start, data, size);
    __m512i x[4];
    for (int n = 0; n < 4; n++) x[n] = _mm512_loadu_si512(data + 64 * n);
    x[0] = _mm512_xor_si512(x[0], _mm512_maskz_set1_epi32(1, (int)start));
    for (data += 256, size -= 256; size >= 256; data += 256, size -= 256)
        for (int n = 0; n < 4; n++) x[n] = fold(x[n], over_256, _mm512_loadu_si512(data + 64 * n));
    for (int n = 1; n < 4; n++) x[0] = fold(x[0], over_64, x[n]);
    for (; size >= 64; data += 64, size -= 64) x[0] = fold(x[0], over_64, _mm512_loadu_si512(data));
    uint8_t folded[64];
    _mm512_storeu_si512(folded, x[0]);
    return crc_by_instruction(crc_by_instruction(0, folded, 64), data, size);
}
#endif

static uint32_t (*update)(uint32_t, const uint8_t *, size_t) = crc_by_table;

void choose_crc(bool special) {
    if (!slices[0][1]) fill_slices();
#ifdef SPECIAL
    if (!over_long[0][1]) {
        fill_advance(over_long, LONG_LANE);
        fill_advance(over_short, SHORT_LANE);
    }
    update = special && HAS_SPECIAL() ? crc_by_instruction : crc_by_table;
#endif
#ifdef FOLDING
    fill_fold(over_256, 256);
    fill_fold(over_64, 64);
    if (special && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq")) update = crc_by_folding;
#endif
}

uint32_t extend_crc(uint32_t crc, const uint8_t *data, size_t size) { return ~update(~crc, data, size); }

uint32_t masked_crc(const uint8_t *data, size_t size) {
    uint32_t crc = extend_crc(0, data, size);
    return (crc >> 15 | crc << 17) + 0xa282ead8u;
}
