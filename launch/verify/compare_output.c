/* Compares what two runs have printed. The lines of standard output must come in the same order. An optional
 * line is compared only if the other run has one with the same wording in the same step. */
#include "launch/verify/verify.h"
#include "shim/base/digest.h"
#include "shim/base/log.h"

#include <math.h>
#include <search.h>
#include <stdlib.h>
#include <sys/param.h>

/* float32 is printed with more digits than are accurate, and a float64 program may count in float32. */
#define LEAST_TOLERANCE 1e-5
#define REPEATS_WITHIN 1e-3
/* From this drift on, a sample's argmax may change, so a count of correct predictions may be off by one. */
#define DRIFT_THAT_MISCOUNTS 1e-5

typedef struct {
    const HvdPrinted *reference;
    const HvdComparison *tensors;
    /* What varies between two runs alone: lines by their index, and numbers by wording and column. */
    bool *line_varies, order_varies;
    void *varying_columns;
} Judge;

static bool is_required(const Judge *judge, const HvdLine *line)
{
    return !line->is_optional && !judge->order_varies;
}

static size_t count_required(const HvdPrinted *printed)
{
    size_t count = 0;
    for (size_t i = 0; i < printed->count; i++)
        count += !printed->at[i].is_optional;
    return count;
}

typedef struct {
    const HvdPrinted *printed;
    size_t required, optional; /* where the search for each kind of line continues */
} Cursor;

static const HvdLine *next_required(const Judge *judge, Cursor *cursor)
{
    while (cursor->required < cursor->printed->count)
        if (is_required(judge, &cursor->printed->at[cursor->required++]))
            return &cursor->printed->at[cursor->required - 1];
    return NULL;
}

static const HvdLine *find_twin(const Judge *judge, const HvdLine *line, Cursor *cursor)
{
    if (is_required(judge, line))
        return next_required(judge, cursor);
    for (size_t i = cursor->optional; i < cursor->printed->count; i++) {
        const HvdLine *twin = &cursor->printed->at[i];
        if (!is_required(judge, twin) && twin->step == line->step && twin->wording == line->wording) {
            cursor->optional = i + 1;
            return twin;
        }
    }
    return NULL;
}

static void *key_of(const HvdLine *line, int column)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    return (void *)(uintptr_t)hvd_mix(line->wording, (uint64_t)column);
}

static int order_keys(const void *a, const void *b)
{
    return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

static void keep_key(void *key)
{
    (void)key;
}

static bool are_close(const Judge *judge, int step, HvdNumber a, HvdNumber b)
{
    const HvdComparison *tensors = judge->tensors;
    double drift = MAX(tensors->drifts[step], tensors->drifts[step + 1]);
    double gap = fabs(a.value - b.value), size = MAX(fabs(a.value), fabs(b.value));
    bool is_coarse = tensors->precision > HVD_PRECISION_F32;
    double spread = 2 * sqrt(drift), own = hvd_tolerance(tensors->precision) / 20;
    if (!a.unit && !b.unit)
        return gap <= (is_coarse || drift > DRIFT_THAT_MISCOUNTS ? 1 + (spread + own) * size / 10 : 0);
    /* The two may have been rounded opposite ways, and a number near 0 may be a difference of large ones. */
    double unit = a.unit && b.unit ? MIN(a.unit, b.unit) : MAX(a.unit, b.unit);
    double least = LEAST_TOLERANCE + (is_coarse ? own : 0) + (drift > DRIFT_THAT_MISCOUNTS ? spread / 2 : 0);
    return gap <= 1.01 * unit + least + (LEAST_TOLERANCE + own + spread) * size;
}

static void learn(Judge *judge, const HvdPrinted *again)
{
    judge->order_varies = count_required(again) != count_required(judge->reference);
    Cursor cursor = {again, 0, 0};
    for (size_t i = 0; i < judge->reference->count; i++) {
        const HvdLine *line = &judge->reference->at[i], *twin = find_twin(judge, line, &cursor);
        judge->line_varies[i] = !twin || twin->wording != line->wording;
        for (int column = 0; twin && !judge->line_varies[i] && column < line->count; column++) {
            HvdNumber a = line->numbers[column], b = twin->numbers[column];
            /* A timing may differ in its last digit only, whereas a result repeats (on a GPU, nearly). */
            if (fabs(a.value - b.value) > (a.unit ? REPEATS_WITHIN * fabs(a.value) : 0))
                tsearch(key_of(line, column), &judge->varying_columns, order_keys);
        }
    }
}

static bool are_equal(const Judge *judge, const HvdLine *line, const HvdLine *twin)
{
    if (!twin || twin->wording != line->wording)
        return false;
    for (int column = 0; column < line->count; column++)
        if (!are_close(judge, line->step, line->numbers[column], twin->numbers[column]) &&
            !tfind(key_of(line, column), &judge->varying_columns, order_keys))
            return false;
    return true;
}

static void record_difference(HvdPrintedComparison *result, const HvdLine *alone, const HvdLine *ranks)
{
    int step = MIN(alone ? alone->step : INT_MAX, ranks ? ranks->step : INT_MAX);
    if (*result->finding && result->step <= step)
        return;
    result->step = step;
    snprintf(result->finding, sizeof result->finding,
             "%s step %d, the program prints another line\n  alone         %.400s\n  on the ranks  %.400s",
             step ? "after" : "before", MAX(step, 1), alone ? alone->text : "(none)",
             ranks ? ranks->text : "(none)");
}

HvdPrintedComparison hvd_printed_compare(const HvdPrinted *reference, const HvdPrinted *other,
                                         const HvdPrinted *again, const HvdComparison *tensors)
{
    HvdPrintedComparison result = {0};
    Judge judge = {reference, tensors, .line_varies = hvd_allocate(reference->count + 1, sizeof(bool))};
    if (!judge.line_varies)
        exit(EXIT_FAILURE);
    if (again)
        learn(&judge, again);
    Cursor cursor = {other, 0, 0};
    for (size_t i = 0; i < reference->count; i++) {
        const HvdLine *line = &reference->at[i], *twin = find_twin(&judge, line, &cursor);
        if (twin ? judge.line_varies[i] : !is_required(&judge, line))
            continue;
        if (are_equal(&judge, line, twin))
            result.lines++;
        else
            record_difference(&result, line, twin);
    }
    const HvdLine *extra = next_required(&judge, &cursor);
    if (extra)
        record_difference(&result, NULL, extra);
    tdestroy(judge.varying_columns, keep_key);
    free(judge.line_varies);
    return result;
}
