/* Cuts a box out of an image and resizes it with a triangle filter that widens when shrinking, as Pillow's BILINEAR
 * does. Turning, flipping and separating the channels are part of the same pass. kernels.py describes the call. */
#include <math.h>

#include "codec.h"

enum { FLIP_COLUMNS = 1, FLIP_ROWS = 2, TRANSPOSE = 4, LANES = 4, MAX_SIDE = 1 << 28 };

/* For each output pixel along one axis: its first input pixel, and the weights of that one and the `taps - 1` next. */
typedef struct {
    int size, taps, *firsts;
    float *weights;
} Filter;

static bool make_filter(Filter *f, int input, double low, double high, int output) {
    double scale = (high - low) / output, radius = scale > 1 ? scale : 1;
    f->size = output;
    f->taps = (int)fmin(ceil(2 * radius), input);
    f->firsts = malloc((size_t)output * sizeof *f->firsts);
    f->weights = malloc((size_t)output * (size_t)f->taps * sizeof *f->weights);
    if (!f->firsts || !f->weights) return false;
    for (int n = 0; n < output; n++) {
        double centre = low + (n + 0.5) * scale, total = 0;
        int first = (int)(centre - radius + 0.5);
        f->firsts[n] = first = first < 0 ? 0 : first > input - f->taps ? input - f->taps : first;
        float *weights = f->weights + (size_t)n * (size_t)f->taps;
        for (int tap = 0; tap < f->taps; tap++) {
            double weight = 1 - fabs(first + tap + 0.5 - centre) / radius;
            total += weights[tap] = weight > 0 ? (float)weight : 0;
        }
        for (int tap = 0; tap < f->taps; tap++) weights[tap] /= (float)total;
    }
    return true;
}

typedef struct {
    const uint8_t *pixels;
    uint8_t *out; /* where the box's top row goes */
    size_t row_bytes, channels;
    ptrdiff_t row_step, column_step, plane_step;
    bool reversed; /* each row */
    Filter rows, columns;
    float *line; /* one output row, not yet resized along its length; a pixel of padding follows it */
    uint8_t *done; /* that row resized, with LANES bytes for each pixel */
} Job;

typedef float Pixel __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* Up to three rows are summed in one pass over the line. */
INLINE void add_rows(float *restrict line, const uint8_t *restrict in, size_t row_bytes, size_t size,
                     const float *restrict weights, int taps, bool first) {
    for (size_t n = 0; n < size; n++) {
        float sum = weights[0] * in[n];
        for (int tap = 1; tap < taps; tap++) sum += weights[tap] * in[(size_t)tap * row_bytes + n];
        line[n] = first ? sum : line[n] + sum;
    }
}

INLINE void blend_rows(const Job *job, int row, size_t start, size_t size) {
    const float *weights = job->rows.weights + (size_t)row * (size_t)job->rows.taps;
    const uint8_t *in = job->pixels + (size_t)job->rows.firsts[row] * job->row_bytes + start;
    int taps = job->rows.taps, done;
    while (taps > 1 && weights[taps - 1] == 0) taps--;
    if (taps == 1) add_rows(job->line, in, job->row_bytes, size, weights, done = 1, true);
    else if (taps == 2) add_rows(job->line, in, job->row_bytes, size, weights, done = 2, true);
    else add_rows(job->line, in, job->row_bytes, size, weights, done = 3, true);
    for (; done < taps; done++)
        add_rows(job->line, in + (size_t)done * job->row_bytes, 0, size, weights + done, 1, false);
}

/* All channels of a pixel are summed as one vector. The lanes past them hold its neighbour's, and are dropped. */
INLINE void blend_columns(const Job *job, float *restrict sums, size_t start, int taps) {
    const float *weights = job->columns.weights, *line = job->line;
    const int *firsts = job->columns.firsts;
    size_t channels = job->channels;
    int size = job->columns.size, step = job->reversed ? -1 : 1;
    Pixel *out = (Pixel *)sums + (job->reversed ? size - 1 : 0);
    for (int n = 0; n < size; n++, weights += taps) {
        const float *in = line + ((size_t)firsts[n] * channels - start);
        Pixel sum = {0.5f, 0.5f, 0.5f, 0.5f};
        for (int tap = 0; tap < taps; tap++) sum += weights[tap] * *(const Pixel *)(in + (size_t)tap * channels);
        out[step * n] = sum;
    }
}

INLINE uint8_t to_byte(float value) { return (uint8_t)((int)value < 255 ? (int)value : 255); }

INLINE void resample_rows(const Job *job, float *restrict sums) {
    size_t width = (size_t)job->columns.size, start = (size_t)job->columns.firsts[0] * job->channels;
    size_t stop = (size_t)(job->columns.firsts[width - 1] + job->columns.taps) * job->channels;
    uint8_t *restrict done = job->done;
    for (int row = 0; row < job->rows.size; row++) {
        blend_rows(job, row, start, stop - start);
        switch (job->columns.taps) { /* a loop of known length is unrolled */
        case 2: blend_columns(job, sums, start, 2); break;
        case 3: blend_columns(job, sums, start, 3); break;
        case 4: blend_columns(job, sums, start, 4); break;
        default: blend_columns(job, sums, start, job->columns.taps);
        }
        for (size_t n = 0; n < LANES * width; n++) done[n] = to_byte(sums[n]);
        for (size_t channel = 0; channel < job->channels; channel++) {
            uint8_t *restrict out = job->out + (ptrdiff_t)channel * job->plane_step + row * job->row_step;
            const uint8_t *in = done + channel;
            ptrdiff_t step = job->column_step, size = (ptrdiff_t)width;
            if (step == 1) for (ptrdiff_t n = 0; n < size; n++) out[n] = in[LANES * n];
            else for (ptrdiff_t n = 0; n < size; n++) out[step * n] = in[LANES * n];
        }
    }
}

#if defined(X86_DISPATCH)
__attribute__((target("avx2"))) static void resample_wide(const Job *job, float *sums) { resample_rows(job, sums); }
#endif

static void resample(const Job *job, float *sums) {
#if defined(X86_DISPATCH)
    if (__builtin_cpu_supports("avx2")) return resample_wide(job, sums);
#endif
    resample_rows(job, sums);
}

/* Say where rows and columns go. The flips apply to the image as it is stored, and the transposition comes last. */
static void orient(Job *job, int turn) {
    ptrdiff_t height = job->rows.size, width = job->columns.size;
    job->plane_step = height * width;
    job->row_step = turn & TRANSPOSE ? 1 : width;
    job->column_step = turn & TRANSPOSE ? height : 1;
    if (turn & FLIP_ROWS) job->out += (height - 1) * job->row_step, job->row_step *= -1;
    job->reversed = turn & FLIP_COLUMNS;
}

static bool is_side(int size) { return 0 < size && size <= MAX_SIDE; }

PyObject *kernel_resample(PyObject *module, PyObject *args) {
    PyObject *in_object, *out_object, *pins, *result = NULL;
    int height, width, channels, out_height, out_width, turn;
    double left, top, right, bottom;
    Cursor in;
    Vector out;
    if (!PyArg_ParseTuple(args, "O(iii)(dddd)O(ii)i", &in_object, &height, &width, &channels, &left, &top, &right,
                          &bottom, &out_object, &out_height, &out_width, &turn) || !(pins = PyList_New(0)))
        return NULL;
    if (!pin(pins, in_object, &in) || !pin_writable(pins, out_object, &out)) goto end;
    if (!is_side(height) || !is_side(width) || !is_side(out_height) || !is_side(out_width) || channels < 1 ||
        channels > LANES || remaining(in) != (uint64_t)height * width * channels ||
        out.capacity != (uint64_t)out_height * out_width * channels ||
        !(0 <= left && left < right && right <= width && 0 <= top && top < bottom && bottom <= height)) {
        PyErr_SetString(PyExc_ValueError, "the image, the box and the output do not fit together");
        goto end;
    }
    Job job = {in.at, out.data, (size_t)width * (size_t)channels, (size_t)channels};
    bool ready;
    Py_BEGIN_ALLOW_THREADS
    float *sums = malloc((size_t)out_width * sizeof(Pixel));
    job.line = calloc(job.row_bytes + LANES, sizeof *job.line);
    job.done = malloc((size_t)out_width * LANES);
    ready = sums && job.line && job.done && make_filter(&job.rows, height, top, bottom, out_height) &&
            make_filter(&job.columns, width, left, right, out_width);
    if (ready) {
        orient(&job, turn);
        resample(&job, sums);
    }
    void *owned[] = {sums, job.line, job.done,
                     job.rows.firsts, job.rows.weights, job.columns.firsts, job.columns.weights};
    for (size_t n = 0; n < sizeof owned / sizeof *owned; n++) free(owned[n]);
    Py_END_ALLOW_THREADS
    result = ready ? Py_NewRef(Py_None) : PyErr_NoMemory();
end:
    Py_DECREF(pins);
    return result;
}
