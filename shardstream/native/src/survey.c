/* Learns which features some records have, and checks every byte of them against the Example schema. */
#include "example.h"

/* The fields of `Usage` in codec.py. A step of a feature list counts as a list. */
typedef struct {
    unsigned kinds, empty_kinds;
    long long records, shortest, longest, bytes, gaps;
} Usage;

#define UNUSED ((Usage){.shortest = MAX_RECORD_BYTES})

typedef struct {
    Usage total, latest; /* `latest` joins the total once no later entry of its record can replace it */
    size_t row;
} Entry;

static void add(Usage *sum, const Usage *part) {
    sum->kinds |= part->kinds;
    sum->empty_kinds |= part->empty_kinds;
    sum->records += part->records;
    sum->bytes += part->bytes;
    sum->gaps += part->gaps;
    if (part->shortest < sum->shortest) sum->shortest = part->shortest;
    if (part->longest > sum->longest) sum->longest = part->longest;
}

static void add_list(Usage *usage, const Tally *tally) {
    long long count = (long long)tally->count;
    Usage list = {.shortest = count, .longest = count};
    list.bytes = tally->kind == BYTES ? (long long)tally->bytes : count * (tally->kind == INTS ? 8 : 4);
    *(count ? &list.kinds : &list.empty_kinds) = 1u << tally->kind;
    add(usage, &list);
}

static int measure(unsigned section, Cursor value_fields, Usage *usage) {
    Sink nowhere = {0};
    Tally tally;
    *usage = UNUSED;
    if (section == CONTEXT) {
        if (read_context(value_fields, &nowhere, &tally)) return MALFORMED;
        if (tally.kind != NO_KIND) add_list(usage, &tally);
        usage->records = tally.kind != NO_KIND;
        return FINE;
    }
    Walk walk = {.record = value_fields};
    Cursor feature;
    int more;
    usage->records = 1;
    while ((more = next_step(&walk, &feature)) > 0) {
        if (read_step(feature, &nowhere, &tally)) return MALFORMED;
        if (tally.kind == NO_KIND) usage->gaps++;
        else add_list(usage, &tally);
    }
    return more ? MALFORMED : FINE;
}

static int survey_record(Cursor payload, size_t row, Keys *keys, Vector *entries) {
    Walk walk = {.record = payload};
    Cursor key, value_fields;
    int32_t number = -1;
    int more;
    while ((more = next_entry(&walk, &key, &value_fields)) > 0) {
        if ((number = keys_find(keys, number, walk.section, key)) < 0) {
            Entry fresh = {UNUSED, UNUSED, row};
            if (keys->count == MAX_FEATURES) return TOO_MANY_KEYS;
            if (!vector_push(entries, &fresh, sizeof fresh) || (number = keys_add(keys, walk.section, key)) < 0)
                return NO_MEMORY;
        }
        Entry *entry = (Entry *)entries->data + number;
        if (entry->row != row) add(&entry->total, &entry->latest);
        entry->row = row;
        if (measure(walk.section, value_fields, &entry->latest)) return MALFORMED;
    }
    return more ? MALFORMED : FINE;
}

static PyObject *list_usages(const Keys *keys, Entry *entries) {
    PyObject *list = PyList_New(keys->count);
    for (int32_t n = 0; list && n < keys->count; n++) {
        const Key *key = key_at(keys, n);
        Usage *u = &entries[n].total;
        add(u, &entries[n].latest);
        PyObject *item = Py_BuildValue("Iy#(IILLLLL)", key->section, key->text.at, (Py_ssize_t)remaining(key->text),
                                       u->kinds, u->empty_kinds, u->records, u->shortest, u->longest, u->bytes, u->gaps);
        if (!item || PyList_SetItem(list, n, item)) Py_CLEAR(list);
    }
    return list;
}

PyObject *codec_survey(PyObject *module, PyObject *args) {
    PyObject *data_object, *places_object, *pins, *usages = NULL;
    if (!PyArg_ParseTuple(args, "OO", &data_object, &places_object) || !(pins = PyList_New(0))) return NULL;
    Cursor data, places, payload;
    Keys keys = NO_KEYS;
    Vector entries = {0};
    int fault = FINE;
    size_t row = 0;
    if (pin(pins, data_object, &data) && pin(pins, places_object, &places)) {
        Py_BEGIN_ALLOW_THREADS
        for (; !fault && row < remaining(places) / 8; row++) {
            bool inside = payload_at(data, load64(places.at + 8 * row), &payload);
            fault = inside ? survey_record(payload, row, &keys, &entries) : MALFORMED;
        }
        Py_END_ALLOW_THREADS
        if (fault == NO_MEMORY) PyErr_NoMemory();
        else usages = fault ? PyList_New(0) : list_usages(&keys, (Entry *)entries.data);
    }
    keys_free(&keys);
    free(entries.data);
    Py_DECREF(pins);
    return usages ? Py_BuildValue("inN", fault, fault ? (Py_ssize_t)row - 1 : -1, usages) : NULL;
}
