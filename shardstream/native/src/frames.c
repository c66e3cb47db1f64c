/* TFRecord framing: find records and check both of their checksums. */
#include "codec.h"

bool payload_at(Cursor chunk, uint64_t offset, Cursor *payload) {
    Cursor before, header;
    return take(&chunk, offset, &before) && take(&chunk, HEADER_BYTES, &header) &&
           take(&chunk, load64(header.at), payload) && remaining(*payload) <= MAX_RECORD_BYTES;
}

void seal_frame(uint8_t *frame, uint64_t payload_size) {
    memcpy(frame, &payload_size, 8);
    uint32_t crc = masked_crc(frame, 8);
    memcpy(frame + 8, &crc, 4);
    crc = masked_crc(frame + HEADER_BYTES, payload_size);
    memcpy(frame + HEADER_BYTES + payload_size, &crc, 4);
}

static int take_frame(Cursor *data, uint32_t *crc) {
    Cursor rest = *data, header, payload, footer;
    if (!take(&rest, HEADER_BYTES, &header)) return CUT_SHORT;
    if (masked_crc(header.at, 8) != load32(header.at + 8)) return BAD_LENGTH;
    uint64_t size = load64(header.at);
    if (size > MAX_RECORD_BYTES) return TOO_LARGE;
    if (!take(&rest, size, &payload) || !take(&rest, 4, &footer)) return CUT_SHORT;
    *crc = load32(footer.at);
    if (masked_crc(payload.at, size) != *crc) return BAD_PAYLOAD;
    *data = rest;
    return SCANNED;
}

/* Ties a payload's checksum to the record's number. Indexes store sums of marks, so this can never change. */
INLINE uint32_t mark(uint32_t crc, uint64_t number) {
    uint32_t x = crc + (uint32_t)number * 0x9e3779b1u;
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

PyObject *codec_scan(PyObject *module, PyObject *args) {
    PyObject *data_object, *places_object, *marks_object, *pins;
    unsigned long long first, base;
    if (!PyArg_ParseTuple(args, "OKKOO", &data_object, &first, &base, &places_object, &marks_object)) return NULL;
    if (!(pins = PyList_New(0))) return NULL;
    Cursor data;
    Vector places, marks = {0};
    if (!pin(pins, data_object, &data) || !pin_writable(pins, places_object, &places) ||
        (marks_object != Py_None && !pin_writable(pins, marks_object, &marks))) {
        Py_DECREF(pins);
        return NULL;
    }
    const uint8_t *start = data.at;
    size_t count = 0;
    uint32_t total = 0;
    int status = SCANNED;
    Py_BEGIN_ALLOW_THREADS
    for (; count < places.capacity / 8 && remaining(data); count++) {
        uint64_t place = base + (uint64_t)(data.at - start);
        uint32_t crc;
        if ((status = take_frame(&data, &crc)) != SCANNED) break;
        uint32_t marked = mark(crc, first + count);
        total += marked;
        memcpy(places.data + 8 * count, &place, 8);
        if (count < marks.capacity / 4) memcpy(marks.data + 4 * count, &marked, 4);
    }
    Py_END_ALLOW_THREADS
    Py_DECREF(pins);
    return Py_BuildValue("innI", status, (Py_ssize_t)count, (Py_ssize_t)(data.at - start), (unsigned)total);
}
