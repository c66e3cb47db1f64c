/* CRC-32C, with the CPU's instruction where there is one and with tables elsewhere. */
#include "codec.h"

#if defined(X86_DISPATCH)
#include <nmmintrin.h>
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
}

uint32_t masked_crc(const uint8_t *data, size_t size) {
    uint32_t crc = ~update(0xffffffffu, data, size);
    return (crc >> 15 | crc << 17) + 0xa282ead8u;
}
