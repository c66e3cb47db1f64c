/* Decodes a part of a JPEG with libjpeg-turbo, which can leave out the columns beside it and the rows below it.
 * No Python binding offers that. Nothing is linked: ../jpeg.py finds the functions in Pillow's copy. */
#include <setjmp.h>

#include "codec.h"

/* The fronts of libjpeg's two public structures, which are the same in its interfaces 62, 70 and 80. */
typedef struct Decompressor Decompressor;

typedef struct {
    void (*fail)(Decompressor *), (*report)(Decompressor *, int level), (*print)(Decompressor *);
    void (*format)(Decompressor *, char *text), (*reset)(Decompressor *);
    int code, numbers[20];
    long long rest[32];
    /* Ours. */
    jmp_buf escape;
    char text[256];
} Errors;

struct Decompressor {
    Errors *errors;
    void *managers[3];
    int states[2];
    void *source;
    unsigned width, height;
    int components, stored_colours, colours;
    unsigned numerator, divisor;
    double gamma;
    int settings[12];
    unsigned out_width, out_height;
    int out_colour_components, out_components;
    long long rest[256];
};

enum { GREY = 1, RGB = 2, CMYK = 4, ROWS_A_CALL = 16 };

typedef struct { /* in the order of FUNCTIONS in jpeg.py */
    void *(*std_error)(Errors *);
    void (*create)(Decompressor *, int version, size_t size);
    void (*set_source)(Decompressor *, const uint8_t *, unsigned long);
    int (*read_header)(Decompressor *, int), (*start)(Decompressor *);
    void (*crop)(Decompressor *, unsigned *left, unsigned *width);
    unsigned (*skip)(Decompressor *, unsigned), (*read)(Decompressor *, uint8_t **, unsigned);
    void (*destroy)(Decompressor *);
} Library;

typedef struct {
    Library library;
    Decompressor jpeg;
    Errors errors;
    Cursor file;
    Vector out;
    unsigned divisor, channels, left, top, width, height;
} Job;

static void fail(Decompressor *jpeg) {
    jpeg->errors->format(jpeg, jpeg->errors->text);
    longjmp(jpeg->errors->escape, 1);
}

/* The library would go on past missing or garbled data, and paint something. Stray bytes between markers do no harm. */
static void report(Decompressor *jpeg, int level) {
    char text[sizeof jpeg->errors->text];
    if (level >= 0) return;
    jpeg->errors->format(jpeg, text);
    if ((strstr(text, "Corrupt") && !strstr(text, "extraneous")) || strstr(text, "Premature")) fail(jpeg);
}

/* The library refuses a wrong version and then a wrong size, and each time says what it has itself. */
static int refusal(Job *job, int version) {
    if (!setjmp(job->errors.escape)) job->library.create(&job->jpeg, version, 0);
    return job->errors.numbers[0];
}

static bool refuse(Job *job, const char *why) {
    snprintf(job->errors.text, sizeof job->errors.text, "%s", why);
    return false;
}

static bool decode(Job *job, int version, int size) {
    const Library *library = &job->library;
    Decompressor *jpeg = &job->jpeg;
    if (setjmp(job->errors.escape)) return false;
    library->create(jpeg, version, (size_t)size);
    library->set_source(jpeg, job->file.at, remaining(job->file));
    library->read_header(jpeg, true);
    if ((uint64_t)jpeg->width * jpeg->height > MAX_PIXELS) return refuse(job, "it is past the limit of pixels");
    jpeg->colours = job->channels == 1 ? GREY : job->channels == 4 ? CMYK : RGB;
    jpeg->numerator = 1;
    jpeg->divisor = job->divisor;
    library->start(jpeg);
    if ((uint64_t)job->left + job->width > jpeg->out_width || (uint64_t)job->top + job->height > jpeg->out_height)
        return refuse(job, "its headers disagree about its size");
    library->crop(jpeg, &job->left, &job->width);
    size_t row_bytes = (size_t)jpeg->out_width * (size_t)jpeg->out_components;
    if (row_bytes != (size_t)job->width * job->channels || row_bytes * job->height > job->out.capacity)
        return refuse(job, "its pixels do not fit their buffer");
    if (library->skip(jpeg, job->top) != job->top) return refuse(job, "it ends early");
    for (unsigned row = 0, read; row < job->height; row += read) {
        uint8_t *rows[ROWS_A_CALL];
        unsigned count = job->height - row < ROWS_A_CALL ? job->height - row : ROWS_A_CALL;
        for (unsigned n = 0; n < count; n++) rows[n] = job->out.data + (row + n) * row_bytes;
        if (!(read = library->read(jpeg, rows, count))) return refuse(job, "it ends early");
    }
    return true;
}

static PyObject *run(Job *job) {
    job->jpeg.errors = job->library.std_error(&job->errors);
    job->errors.fail = fail;
    job->errors.report = report;
    int version = refusal(job, 0), size = refusal(job, version);
    if ((version != 62 && version != 70 && version != 80) || size <= 0 || (size_t)size > sizeof job->jpeg)
        return Py_NewRef(Py_None);
    bool done;
    Py_BEGIN_ALLOW_THREADS
    done = decode(job, version, size);
    job->library.destroy(&job->jpeg);
    Py_END_ALLOW_THREADS
    return done ? Py_BuildValue("II", job->left, job->width) : PyErr_Format(PyExc_ValueError, "%s", job->errors.text);
}

PyObject *kernel_decode_jpeg(PyObject *module, PyObject *args) {
    PyObject *addresses, *file, *out, *pins, *result = NULL;
    Job job = {0};
    Cursor table;
    if (!PyArg_ParseTuple(args, "OOII(IIII)O", &addresses, &file, &job.divisor, &job.channels, &job.left, &job.top,
                          &job.width, &job.height, &out) || !(pins = PyList_New(0)))
        return NULL;
    if (pin(pins, addresses, &table) && pin(pins, file, &job.file) && pin_writable(pins, out, &job.out)) {
        if (remaining(table) == sizeof job.library) {
            memcpy(&job.library, table.at, sizeof job.library);
            result = run(&job);
        } else {
            PyErr_SetString(PyExc_TypeError, "the table does not have an address for each function");
        }
    }
    Py_DECREF(pins);
    return result;
}
