/* The C codec: bytes in and buffers out. `Codec` in codec.py describes the functions; policy and wording stay there. */
#include "codec.h"

static PyObject *use_special_instructions(PyObject *module, PyObject *flag) {
    int allowed = PyObject_IsTrue(flag);
    if (allowed < 0) return NULL;
    choose_crc(allowed);
    choose_varints(allowed);
    return Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"scan", codec_scan, METH_VARARGS, "Find frames and check their checksums."},
    {"decode", codec_decode, METH_VARARGS, "Decode records into columns."},
    {"survey", codec_survey, METH_VARARGS, "Learn which features records have."},
    {"encode", codec_encode, METH_VARARGS, "Encode rows as framed Examples."},
    {"crc32c", kernel_crc32c, METH_VARARGS, "Extend a CRC-32C."},
    {"to_bytes", kernel_to_bytes, METH_O, "Copy each of a list of buffers."},
    {"use_special_instructions", use_special_instructions, METH_O, "Let tests reach the code that older CPUs run."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    choose_crc(true);
    choose_varints(true);
    return PyModuleDef_Init(&definition);
}
