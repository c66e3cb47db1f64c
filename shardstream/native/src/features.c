/* Reads the values of a Feature into a sink. */
#include "example.h"

enum { BATCH = 512 }; /* varints that are decoded together before they are narrowed or widened */

/* Append bytes, unless they would overrun a fixed sink. The caller then finds the count wrong. */
static int put(Sink *sink, const void *data, size_t size) {
    if (!size || (sink->fixed && size > sink->values.capacity - sink->values.size)) return FINE;
    return vector_push(&sink->values, data, size) ? FINE : NO_MEMORY;
}

static void convert(const uint32_t *numbers, size_t count, Sink *sink, uint8_t *out, Tally *tally) {
    uint32_t bits = 0; /* `high` is all ones, so one number above it makes their union so */
    for (size_t n = 0; n < count; n++) bits |= numbers[n];
    tally->out_of_range |= bits > sink->high;
    switch (sink->item_size) {
    case 8: for (size_t n = 0; n < count; n++) store_integer(out + 8 * n, 8, numbers[n]); break;
    case 4: memcpy(out, numbers, 4 * count); break;
    case 2: for (size_t n = 0; n < count; n++) store_integer(out + 2 * n, 2, numbers[n]); break;
    default: for (size_t n = 0; n < count; n++) out[n] = (uint8_t)numbers[n];
    }
}

/* Take as many short varints as come next and fit. Without a sink they are only counted. */
static size_t take_run(Cursor *packed, Sink *sink, Tally *tally) {
    uint32_t numbers[BATCH];
    if (!sink) return take_short_varints(packed, (uint8_t *)numbers, BATCH);
    size_t room = (sink->values.capacity - sink->values.size) / sink->item_size, count;
    uint8_t *out = sink->values.data + sink->values.size;
    if (sink->item_size == 4 && sink->high >= INT32_MAX) {
        count = take_short_varints(packed, out, room);
    } else {
        count = take_short_varints(packed, (uint8_t *)numbers, room < BATCH ? room : BATCH);
        convert(numbers, count, sink, out, tally);
    }
    sink->values.size += count * sink->item_size;
    return count;
}

static int read_integers(Cursor packed, Sink *sink, Tally *tally) {
    if (sink && !sink->fixed && !vector_reserve(&sink->values, remaining(packed) * sink->item_size)) return NO_MEMORY;
    while (remaining(packed)) {
        size_t run = remaining(packed) >= 16 ? take_run(&packed, sink, tally) : 0;
        tally->count += run;
        /* Where there was no run, go on one at a time for a while before trying for another. */
        for (int n = 0; !run && n < 32 && remaining(packed); n++, tally->count++) {
            uint64_t bits;
            if (!take_varint(&packed, 10, &bits)) return MALFORMED;
            if (!sink || sink->item_size > sink->values.capacity - sink->values.size) continue;
            tally->out_of_range |= (int64_t)bits < sink->low || (int64_t)bits > sink->high;
            store_integer(sink->values.data + sink->values.size, sink->item_size, (int64_t)bits);
            sink->values.size += sink->item_size;
        }
    }
    return FINE;
}

/* The bytes of a list's next field: a bytes value, a packed run, or one unpacked number. */
static bool take_values(Cursor *list, int kind, Cursor *values) {
    uint64_t tag, ignored;
    if (!take_varint(list, 5, &tag)) return false;
    if (tag == DELIMITED(1)) return take_delimited(list, values);
    if (kind == FLOATS) return tag == FIXED32_1 && take(list, 4, values);
    values->at = list->at;
    if (kind != INTS || tag != VARINT_1 || !take_varint(list, 10, &ignored)) return false;
    values->end = list->at;
    return true;
}

static int read_list(Cursor list, Sink *sink, Tally *tally) {
    int fault = FINE;
    while (!fault && remaining(list)) {
        Cursor values;
        if (!take_values(&list, tally->kind, &values)) return MALFORMED;
        size_t size = remaining(values);
        if (tally->kind == INTS) {
            fault = read_integers(values, sink, tally);
        } else if (tally->kind == FLOATS) {
            if (size % 4) return MALFORMED;
            tally->count += size / 4;
            if (sink) fault = put(sink, values.at, size);
        } else {
            tally->count++;
            tally->bytes += size;
            if (sink) fault = sink->kind == RAW ? put(sink, values.at, size) : put(sink, &values, sizeof values);
        }
    }
    return fault;
}

static int merge_feature(Cursor feature, Sink *sink, Tally *tally) {
    int fault = FINE;
    while (!fault && remaining(feature)) {
        unsigned kind;
        Cursor list;
        if (!take_field(&feature, INTS, &kind, &list)) return MALFORMED;
        if ((int)kind != tally->kind) { /* the kinds are a oneof, so another one replaces what came before */
            *tally = (Tally){.kind = (int)kind, .start = tally->start};
            sink->values.size = tally->start;
        }
        fault = read_list(list, stored_kind(sink->kind) == tally->kind ? sink : NULL, tally);
    }
    return fault;
}

int read_step(Cursor feature, Sink *sink, Tally *tally) {
    *tally = (Tally){.start = sink->values.size};
    return merge_feature(feature, sink, tally);
}

int read_context(Cursor value_fields, Sink *sink, Tally *tally) {
    int fault = FINE;
    *tally = (Tally){.start = sink->values.size};
    while (!fault && remaining(value_fields)) {
        unsigned number;
        Cursor feature;
        if (!take_field(&value_fields, 2, &number, &feature)) return MALFORMED;
        if (number == 2) fault = merge_feature(feature, sink, tally);
    }
    return fault;
}

int next_step(Walk *walk, Cursor *feature) {
    unsigned number;
    while (!remaining(walk->map)) {
        if (!remaining(walk->record)) return 0;
        if (!take_field(&walk->record, 2, &number, &walk->map)) return -1;
        if (number == 1) walk->map.at = walk->map.end;
    }
    return take_field(&walk->map, 1, &number, feature) ? 1 : -1;
}
