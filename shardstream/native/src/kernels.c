/* Checksums and copies that run without the GIL. They know no format. kernels.py describes them. */
#include "codec.h"

/* The memory of each (place, length) pair, to be freed by the caller; null after an error. A negative length is a null
 * value, and gives a null cursor. Only the chunks that are used are pinned, since a window has hundreds. */
static Cursor *pin_slices(PyObject *pins, PyObject *views, PyObject *table, Cursor *slices, size_t *count) {
    if (!pins || !pin(pins, table, slices)) return NULL;
    size_t chunk_count = (size_t)PyTuple_Size(views), done = 0;
    *count = remaining(*slices) / 16;
    Cursor *spans = calloc(*count + chunk_count + 1, sizeof *spans);
    if (!spans) return (Cursor *)PyErr_NoMemory();
    for (Cursor *chunks = spans + *count; done < *count; done++) {
        uint64_t place = load64(slices->at + 16 * done), size = load64(slices->at + 16 * done + 8);
        uint64_t number = place >> OFFSET_BITS;
        if ((int64_t)size < 0) continue;
        if (number < chunk_count && !chunks[number].at &&
            !pin(pins, PyTuple_GetItem(views, (Py_ssize_t)number), &chunks[number]))
            break;
        Cursor chunk = chunks[number < chunk_count ? number : 0], before;
        if (number >= chunk_count || !take(&chunk, place & (((uint64_t)1 << OFFSET_BITS) - 1), &before) ||
            !take(&chunk, size, &spans[done])) {
            PyErr_Format(PyExc_IndexError, "slice %zu is outside its chunk", done);
            break;
        }
    }
    if (done == *count) return spans;
    free(spans);
    return NULL;
}

/* One value. Where its bytes are still to be copied, `target` is set to their place. */
static PyObject *string_of(Cursor span, PyObject *chunk, bool text, char **target) {
    Py_ssize_t size = (Py_ssize_t)remaining(span);
    if (text) return PyUnicode_DecodeUTF8((const char *)span.at, size, "surrogatepass");
    if (PyBytes_CheckExact(chunk) && PyBytes_Size(chunk) == size) return Py_NewRef(chunk);
    PyObject *item = PyBytes_FromStringAndSize(NULL, size);
    if (item) *target = PyBytes_AsString(item);
    return item;
}

PyObject *kernel_to_strings(PyObject *module, PyObject *args) {
    PyObject *views, *table;
    int text;
    if (!PyArg_ParseTuple(args, "O!Op", &PyTuple_Type, &views, &table, &text)) return NULL;
    size_t count, total = 0;
    PyObject *pins = PyList_New(0);
    Cursor slices, *spans = pin_slices(pins, views, table, &slices, &count);
    char **targets = spans ? calloc(count + 1, sizeof *targets) : NULL;
    PyObject *list = targets ? PyList_New((Py_ssize_t)count) : spans ? PyErr_NoMemory() : NULL;
    for (size_t n = 0; list && n < count; n++) {
        Py_ssize_t number = (Py_ssize_t)(load64(slices.at + 16 * n) >> OFFSET_BITS);
        PyObject *chunk = spans[n].at ? PyTuple_GetItem(views, number) : NULL;
        PyObject *item = chunk ? string_of(spans[n], chunk, text, &targets[n]) : spans[n].at ? NULL : Py_NewRef(Py_None);
        if (!item || PyList_SetItem(list, (Py_ssize_t)n, item)) Py_CLEAR(list);
        if (targets[n]) total += remaining(spans[n]);
    }
    PyThreadState *released = list && total >= LARGE_COPY ? PyEval_SaveThread() : NULL;
    for (size_t n = 0; list && n < count; n++)
        if (targets[n]) memcpy(targets[n], spans[n].at, remaining(spans[n]));
    if (released) PyEval_RestoreThread(released);
    Py_XDECREF(pins);
    free(targets);
    free(spans);
    return list;
}

PyObject *kernel_join_slices(PyObject *module, PyObject *args) {
    PyObject *views, *table, *out_object, *result = NULL;
    if (!PyArg_ParseTuple(args, "O!OO", &PyTuple_Type, &views, &table, &out_object)) return NULL;
    size_t count, done = 0;
    PyObject *pins = PyList_New(0);
    Cursor slices, *spans = pin_slices(pins, views, table, &slices, &count);
    Vector out;
    if (spans && pin_writable(pins, out_object, &out)) {
        PyThreadState *released = out.capacity >= LARGE_COPY ? PyEval_SaveThread() : NULL;
        for (; done < count; done++) {
            size_t size = spans[done].at ? remaining(spans[done]) : 0;
            size_t ahead = done + (size < 512 ? SLICES_AHEAD / 2 : 1);
            if (ahead < count && spans[ahead].at)
                for (size_t at = 0; at < remaining(spans[ahead]) + 63 && at < 512; at += 64)
                    PREFETCH(spans[ahead].at + at);
            if (size > out.capacity - out.size) break;
            if (size) memmove(out.data + out.size, spans[done].at, size);
            out.size += size;
        }
        if (released) PyEval_RestoreThread(released);
        result = done == count ? Py_NewRef(Py_None) : PyErr_Format(PyExc_IndexError, "slice %zu does not fit", done);
    }
    Py_XDECREF(pins);
    free(spans);
    return result;
}

PyObject *kernel_scatter(PyObject *module, PyObject *args) {
    PyObject *views, *table, *outs, *result = NULL;
    if (!PyArg_ParseTuple(args, "O!OO!", &PyTuple_Type, &views, &table, &PyList_Type, &outs)) return NULL;
    size_t count, ready = 0, total = 0;
    PyObject *pins = PyList_New(0);
    Cursor slices, *spans = pin_slices(pins, views, table, &slices, &count);
    Vector *targets = spans ? malloc((count + 1) * sizeof *targets) : NULL;
    if (spans && !targets) PyErr_NoMemory();
    for (; targets && ready < count; total += targets[ready++].capacity) {
        PyObject *out = PyList_GetItem(outs, (Py_ssize_t)ready);
        if (!out || !pin_writable(pins, out, &targets[ready])) break;
        if (!spans[ready].at || remaining(spans[ready]) != targets[ready].capacity) break;
    }
    if (targets && ready == count && (Py_ssize_t)count == PyList_Size(outs)) {
        PyThreadState *released = total >= LARGE_COPY ? PyEval_SaveThread() : NULL;
        for (size_t n = 0; n < count; n++) memmove(targets[n].data, spans[n].at, targets[n].capacity);
        if (released) PyEval_RestoreThread(released);
        result = Py_NewRef(Py_None);
    } else if (!PyErr_Occurred()) {
        PyErr_Format(PyExc_ValueError, "output %zu has not the size of its slice", ready);
    }
    Py_XDECREF(pins);
    free(spans);
    free(targets);
    return result;
}

PyObject *kernel_hash_slices(PyObject *module, PyObject *args) {
    PyObject *views, *table, *out_object, *result = NULL;
    unsigned long long buckets;
    if (!PyArg_ParseTuple(args, "O!OKO", &PyTuple_Type, &views, &table, &buckets, &out_object)) return NULL;
    size_t count;
    PyObject *pins = PyList_New(0);
    Cursor slices, *spans = pin_slices(pins, views, table, &slices, &count);
    Vector out;
    if (spans && pin_writable(pins, out_object, &out)) {
        bool fits = buckets && out.capacity == 8 * count;
        Py_BEGIN_ALLOW_THREADS
        for (size_t n = 0; fits && n < count; n++) {
            if (n + SLICES_AHEAD < count) PREFETCH(spans[n + SLICES_AHEAD].at);
            uint32_t crc = spans[n].at ? short_crc32(spans[n].at, remaining(spans[n])) : 0;
            int64_t bucket = buckets >> 32 ? crc : crc % (uint32_t)buckets;
            memcpy(out.data + 8 * n, &bucket, 8);
        }
        Py_END_ALLOW_THREADS
        result = fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "no buckets, or no int64 for each slice");
    }
    Py_XDECREF(pins);
    free(spans);
    return result;
}

static PyObject *checksum(PyObject *args, uint32_t (*extend)(uint32_t, const uint8_t *, size_t)) {
    PyObject *object, *pins, *result = NULL;
    unsigned crc;
    Cursor data;
    if (!PyArg_ParseTuple(args, "OI", &object, &crc) || !(pins = PyList_New(0))) return NULL;
    if (pin(pins, object, &data)) {
        PyThreadState *released = remaining(data) >= LARGE_COPY ? PyEval_SaveThread() : NULL;
        crc = extend(crc, data.at, remaining(data));
        if (released) PyEval_RestoreThread(released);
        result = PyLong_FromUnsignedLong(crc);
    }
    Py_DECREF(pins);
    return result;
}

PyObject *kernel_crc32c(PyObject *module, PyObject *args) { return checksum(args, extend_crc); }
PyObject *kernel_crc32(PyObject *module, PyObject *args) { return checksum(args, extend_crc32); }
