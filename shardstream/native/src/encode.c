/* Encodes rows of flat arrays as framed Examples. Each row is measured, which checks its offsets, and then written. */
#include "codec.h"

#define ABSENT UINT64_MAX
enum { SLACK = 8 }; /* varints are stored eight bytes at a time */
enum { SHORT_KEY = 16, SCALAR_KEY = 100 }; /* with a key of up to SCALAR_KEY bytes, a number's sizes take a byte each */
enum { KEY_HEAD = 4, VALUE_HEAD = 6 };

typedef struct {
    Cursor key, present, rows, items, values; /* as in `Field` of codec.py; null where it has None */
    int kind;
    uint64_t first, last, content, list, feature, entry; /* the current row's items, and its nested sizes */
    bool scalar; /* every row has one number, so its entry is `key_head`, the key, `value_head` and that number */
    uint32_t key_head;
    uint64_t value_head; /* both as for a number of no bytes */
    uint8_t short_key[SHORT_KEY];
} Field;

INLINE uint64_t varint_size(uint64_t value) { return (highest_bit(value | 1) * 9 + 73) / 64; }
INLINE uint64_t field_size(uint64_t size) { return size + (LIKELY(size < 0x80) ? 2 : 1 + varint_size(size)); }

INLINE uint8_t *put_varint(uint8_t *out, uint64_t value) {
    if (value >> 56) {
        for (; value >= 0x80; value >>= 7) *out++ = (uint8_t)(value | 0x80);
        *out = (uint8_t)value;
        return out + 1;
    }
    uint64_t size = varint_size(value), word = value;
    word = (word & 0x000000000fffffffull) | (word & 0x00fffffff0000000ull) << 4;
    word = (word & 0x00003fff00003fffull) | (word & 0x0fffc0000fffc000ull) << 2;
    word = (word & 0x007f007f007f007full) | (word & 0x3f803f803f803f80ull) << 1;
    word |= CONTINUATION_BITS >> (64 - 8 * size) >> 8;
    memcpy(out, &word, 8);
    return out + size;
}

INLINE uint8_t *put_head(uint8_t *out, int number, uint64_t size) {
    out[0] = (uint8_t)DELIMITED(number);
    out[1] = (uint8_t)size;
    return LIKELY(size < 0x80) ? out + 2 : put_varint(out + 1, size);
}

INLINE uint8_t *put_bytes(uint8_t *out, const uint8_t *data, uint64_t size) {
    if (size == 4) memcpy(out, data, 4);
    else memcpy(out, data, size);
    return out + size;
}

/* Offsets n and n + 1, if they exist, are in order and do not pass `limit`. */
INLINE bool span(Cursor offsets, uint64_t n, uint64_t limit, uint64_t *first, uint64_t *last) {
    if (n + 1 >= remaining(offsets) / 8) return false;
    *first = load64(offsets.at + 8 * n);
    *last = load64(offsets.at + 8 * n + 8);
    return *first <= *last && *last <= limit;
}

INLINE bool measure(Field *f, uint64_t row) {
    if (f->present.at && row >= remaining(f->present)) return false;
    if (f->present.at && !f->present.at[row]) {
        f->entry = ABSENT;
        return true;
    }
    uint64_t limit = f->kind == BYTES ? remaining(f->items) / 8 : remaining(f->values) >> (f->kind == INTS ? 3 : 2);
    uint64_t first = row, last = row + 1, content = 0, from, to;
    if (f->rows.at ? !span(f->rows, row, limit, &first, &last) : last > limit) return false;
    if (f->kind == FLOATS) {
        content = 4 * (last - first);
    } else if (f->kind == INTS) {
        for (uint64_t n = first; n < last; n++) content += varint_size(load64(f->values.at + 8 * n));
    } else {
        for (uint64_t n = first; n < last; n++) {
            if (!span(f->items, n, remaining(f->values), &from, &to)) return false;
            content += field_size(to - from);
        }
    }
    f->first = first;
    f->last = last;
    f->content = content;
    f->list = f->kind == BYTES || !content ? content : field_size(content);
    f->feature = field_size(f->list);
    f->entry = field_size(remaining(f->key)) + field_size(f->feature);
    return true;
}

INLINE uint8_t *put_entry(uint8_t *out, const Field f) {
    out = put_head(put_head(out, 1, f.entry), 1, remaining(f.key));
    out = put_bytes(out, f.key.at, remaining(f.key));
    out = put_head(put_head(out, 2, f.feature), f.kind, f.list);
    if (f.kind == BYTES) {
        for (uint64_t n = f.first; n < f.last; n++) {
            uint64_t from = load64(f.items.at + 8 * n), size = load64(f.items.at + 8 * n + 8) - from;
            out = put_bytes(put_head(out, 1, size), f.values.at + from, size);
        }
        return out;
    }
    if (!f.content) return out;
    out = put_head(out, 1, f.content);
    if (f.kind == FLOATS) return put_bytes(out, f.values.at + 4 * f.first, f.content);
    for (uint64_t n = f.first; n < f.last; n++) out = put_varint(out, load64(f.values.at + 8 * n));
    return out;
}

INLINE uint64_t measure_scalar(Field *f, uint64_t row) {
    if (f->kind == INTS) f->content = varint_size(load64(f->values.at + 8 * row));
    return f->content;
}

/* A short key's padding lands on what follows it: at least seven bytes of the entry, the checksum and the slack. */
INLINE uint8_t *put_scalar(uint8_t *restrict out, const Field *restrict f, uint64_t row) {
    uint64_t size = f->content, key = remaining(f->key), value_head = f->value_head + size * 0x010001000100ull;
    uint32_t key_head = f->key_head + ((uint32_t)size << 8);
    memcpy(out, &key_head, KEY_HEAD);
    if (LIKELY(key <= SHORT_KEY)) memcpy(out + KEY_HEAD, f->short_key, SHORT_KEY);
    else memcpy(out + KEY_HEAD, f->key.at, key);
    out += KEY_HEAD + key;
    memcpy(out, &value_head, 8);
    out += VALUE_HEAD;
    if (f->kind == FLOATS) return put_bytes(out, f->values.at + 4 * row, 4);
    return put_varint(out, load64(f->values.at + 8 * row));
}

/* Mark the field as a scalar if it is one in all rows before `stop`. Returns the bytes that it adds to its number. */
static uint64_t plan_scalar(Field *f, Py_ssize_t stop) {
    uint64_t key = remaining(f->key), numbers = remaining(f->values) >> (f->kind == INTS ? 3 : 2);
    f->scalar = f->kind != BYTES && !f->present.at && !f->rows.at && key <= SCALAR_KEY && (uint64_t)stop <= numbers;
    if (!f->scalar) return 0;
    uint8_t head[8] = {0};
    put_head(put_head(head, 1, 2 + key + VALUE_HEAD), 1, key);
    f->key_head = load32(head);
    put_head(put_head(put_head(head, 2, 4), f->kind, 2), 1, 0);
    f->value_head = load64(head);
    f->content = 4;
    if (key && key <= SHORT_KEY) memcpy(f->short_key, f->key.at, key);
    return KEY_HEAD + key + VALUE_HEAD;
}

/* Write rows until one does not fit; `needed` is then the room that it takes. False if an offset is out of bounds. */
static bool encode_rows(Field *fields, size_t count, Py_ssize_t *row, Py_ssize_t stop, Vector *out, uint64_t *needed) {
    uint64_t fixed = 0;
    for (size_t n = 0; n < count; n++) fixed += plan_scalar(&fields[n], stop);
    for (; *row < stop; ++*row) {
        uint64_t features = fixed, number = (uint64_t)*row;
        for (size_t n = 0; n < count; n++) {
            if (fields[n].scalar) features += measure_scalar(&fields[n], number);
            else if (!measure(&fields[n], number)) return false;
            else if (fields[n].entry != ABSENT) features += field_size(fields[n].entry);
        }
        uint64_t payload = field_size(features);
        if (payload > MAX_RECORD_BYTES || payload + FRAME_BYTES + SLACK > out->capacity - out->size) {
            *needed = payload + FRAME_BYTES + SLACK;
            break;
        }
        uint8_t *frame = out->data + out->size, *at = put_head(frame + HEADER_BYTES, 1, features);
        for (size_t n = 0; n < count; n++) {
            if (fields[n].scalar) at = put_scalar(at, &fields[n], number);
            else if (fields[n].entry != ABSENT) at = put_entry(at, fields[n]);
        }
        seal_frame(frame, payload);
        out->size += payload + FRAME_BYTES;
    }
    return true;
}

static bool set_up_field(Field *f, PyObject *spec, PyObject *pins) {
    PyObject *key, *values, *present, *rows, *items;
    if (!PyTuple_Check(spec)) return PyErr_Format(PyExc_ValueError, "a field is not a tuple") != NULL;
    if (!PyArg_ParseTuple(spec, "OiOOOO", &key, &f->kind, &values, &present, &rows, &items)) return false;
    if (f->kind < BYTES || f->kind > INTS) return PyErr_Format(PyExc_ValueError, "%d is not a kind", f->kind) != NULL;
    return pin(pins, key, &f->key) && pin(pins, values, &f->values) &&
           (present == Py_None || pin(pins, present, &f->present)) && (rows == Py_None || pin(pins, rows, &f->rows)) &&
           (f->kind != BYTES || pin(pins, items, &f->items));
}

PyObject *codec_encode(PyObject *module, PyObject *args) {
    PyObject *specs, *out_object, *pins, *result = NULL;
    Py_ssize_t row, stop;
    if (!PyArg_ParseTuple(args, "O!nnO", &PyTuple_Type, &specs, &row, &stop, &out_object)) return NULL;
    if (row < 0) return PyErr_Format(PyExc_ValueError, "the first row is negative");
    if (!(pins = PyList_New(0))) return NULL;
    size_t count = (size_t)PyTuple_Size(specs);
    Field *fields = calloc(count + 1, sizeof *fields);
    Vector out;
    bool ready = fields ? pin_writable(pins, out_object, &out) : PyErr_NoMemory() != NULL;
    for (size_t n = 0; ready && n < count; n++)
        ready = set_up_field(&fields[n], PyTuple_GetItem(specs, (Py_ssize_t)n), pins);
    if (ready) {
        uint64_t needed = 0;
        bool inside;
        Py_BEGIN_ALLOW_THREADS
        inside = encode_rows(fields, count, &row, stop, &out, &needed);
        Py_END_ALLOW_THREADS
        result = inside ? Py_BuildValue("nnK", row, (Py_ssize_t)out.size, (unsigned long long)needed)
                        : PyErr_Format(PyExc_ValueError, "row %zd lies outside its field's arrays", row);
    }
    free(fields);
    Py_DECREF(pins);
    return result;
}
