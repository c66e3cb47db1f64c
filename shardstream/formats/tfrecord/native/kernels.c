/* Checksums and copies that run without the GIL. They know no format: formats/kernels.py lends them to Parquet too. */
#include "codec.h"

enum { LARGE_COPY = 1 << 16 }; /* below this, getting the GIL back takes longer than the work */

PyObject *bytes_list(const Cursor *spans, size_t count) {
    size_t total = 0;
    char **targets = malloc((count + 1) * sizeof *targets);
    PyObject *list = targets ? PyList_New((Py_ssize_t)count) : PyErr_NoMemory();
    for (size_t n = 0; list && n < count; n++) {
        PyObject *item = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)remaining(spans[n]));
        if (item) targets[n] = PyBytes_AsString(item);
        if (!item || PyList_SetItem(list, (Py_ssize_t)n, item)) Py_CLEAR(list);
        total += remaining(spans[n]);
    }
    PyThreadState *released = list && total >= LARGE_COPY ? PyEval_SaveThread() : NULL;
    for (size_t n = 0; list && n < count; n++) memcpy(targets[n], spans[n].at, remaining(spans[n]));
    if (released) PyEval_RestoreThread(released);
    free(targets);
    return list;
}

PyObject *kernel_to_bytes(PyObject *module, PyObject *views) {
    Py_ssize_t count = PyList_Size(views), pinned = 0;
    if (count < 0) return NULL;
    Cursor *spans = malloc(((size_t)count + 1) * sizeof *spans);
    PyObject *pins = spans ? PyList_New(0) : PyErr_NoMemory(), *view;
    while (pins && pinned < count && (view = PyList_GetItem(views, pinned)) && pin(pins, view, &spans[pinned])) pinned++;
    PyObject *list = pins && pinned == count ? bytes_list(spans, (size_t)count) : NULL;
    Py_XDECREF(pins);
    free(spans);
    return list;
}

PyObject *kernel_crc32c(PyObject *module, PyObject *args) {
    PyObject *object, *pins, *result = NULL;
    unsigned crc;
    Cursor data;
    if (!PyArg_ParseTuple(args, "OI", &object, &crc) || !(pins = PyList_New(0))) return NULL;
    if (pin(pins, object, &data)) {
        PyThreadState *released = remaining(data) >= LARGE_COPY ? PyEval_SaveThread() : NULL;
        crc = extend_crc(crc, data.at, remaining(data));
        if (released) PyEval_RestoreThread(released);
        result = PyLong_FromUnsignedLong(crc);
    }
    Py_DECREF(pins);
    return result;
}
