/* Growable arrays, and access to the memory of Python objects. */
#include "codec.h"

/* Py_buffer joins the limited API in 3.11. These two are in the stable ABI of every version, though headers from 3.13
 * on do not declare them. They do not hold the export, so they are only ever called on a memoryview that we keep. */
#if PY_VERSION_HEX >= 0x030D0000
PyAPI_FUNC(int) PyObject_AsReadBuffer(PyObject *, const void **, Py_ssize_t *);
PyAPI_FUNC(int) PyObject_AsWriteBuffer(PyObject *, void **, Py_ssize_t *);
#elif defined(__GNUC__)
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#endif

static uint8_t nothing[1]; /* stands in for the null pointer that an empty buffer may have */

bool vector_grow(Vector *v, size_t extra) {
    if (extra > SIZE_MAX / 4 || v->size > SIZE_MAX / 4) return false;
    size_t capacity = 2 * v->size + extra + 256;
    uint8_t *data = realloc(v->data, capacity);
    if (!data) return false;
    v->data = data;
    v->capacity = capacity;
    return true;
}

static PyObject *keep_view(PyObject *pins, PyObject *object) {
    PyObject *view = PyMemoryView_FromObject(object);
    if (!view) return NULL;
    int failed = PyList_Append(pins, view);
    Py_DECREF(view);
    return failed ? NULL : view;
}

bool pin(PyObject *pins, PyObject *object, Cursor *memory) {
    PyObject *view = keep_view(pins, object);
    const void *data;
    Py_ssize_t size;
    if (!view || PyObject_AsReadBuffer(view, &data, &size)) return false;
    memory->at = size ? data : nothing;
    memory->end = memory->at + size;
    return true;
}

bool pin_writable(PyObject *pins, PyObject *object, Vector *memory) {
    PyObject *view = keep_view(pins, object);
    void *data;
    Py_ssize_t size;
    if (!view || PyObject_AsWriteBuffer(view, &data, &size)) return false;
    *memory = (Vector){size ? data : nothing, 0, (size_t)size};
    return true;
}
