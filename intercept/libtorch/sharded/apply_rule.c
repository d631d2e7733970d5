/* Applies a rule: puts this rank's part in the place of each operand, and makes sharded tensors of the
 * results.
 */
#include "intercept/libtorch/sharded.h"

enum { MOST_OPERANDS = 64, WHOLE = -1, PARTIAL = -2, UNFIT = -3 };

typedef struct {
    HvdValue *value;
    char letter;
    int dim; /* that of its rows, or one of the above */
} Operand;

typedef struct {
    Operand operands[MOST_OPERANDS];
    size_t count;
    int64_t length, rows; /* of the dimension that is split; 0 if the operands are terms of a sum */
    int dim, dimensions;  /* where the leading operand has it, and how many it has */
    int reduced_to;       /* where a reduction leaves it, or PARTIAL */
    Tensor written;
} Call;

static int dimensions_of(Tensor tensor)
{
    return (int)hvd_torch.sizes(tensor).count;
}

static bool add_operand(Call *call, HvdValue *value, char letter)
{
    Tensor tensor = hvd_value_tensor(value);
    if (!tensor)
        return true;
    if (call->count == MOST_OPERANDS || !hvd_tensor_is_plain(tensor) || hvd_tensor_is_complex(tensor) ||
        dimensions_of(tensor) > HVD_MOST_DIMENSIONS)
        return false;
    call->operands[call->count++] = (Operand){value, letter, WHOLE};
    return true;
}

static bool list_operands(Call *call, const char *letters, HvdValue *values)
{
    bool fits = true;
    for (size_t i = 0; fits && letters[i]; i++) {
        const HvdVector *list = letters[i] == 'L' ? hvd_value_list(&values[i]) : NULL;
        for (HvdValue *item = list ? list->begin : NULL; list && fits && item != list->end; item++)
            fits = hvd_use_count(values[i].object) == 1 && add_operand(call, item, 'L');
        fits &= add_operand(call, &values[i], letters[i]);
    }
    return fits;
}

static void lead_with(Call *call, Tensor tensor, HvdSplit split)
{
    call->length = hvd_tensor_size(tensor, split.dim);
    call->rows = split.rows;
    call->dim = (int)split.dim;
    call->dimensions = dimensions_of(tensor);
}

/* Follows the first operand that is sharded as the rule wants. */
static bool find_lead(Call *call, const HvdRule *rule)
{
    const char *leaders = strchr(rule->arguments, 'r') ? "rc" : "bBL";
    for (const Operand *operand = call->operands; operand < call->operands + call->count; operand++) {
        HvdSplit split;
        if (strchr("pP", operand->letter))
            return true;
        if (strchr(leaders, operand->letter) && hvd_sharded_split(operand->value->tensor, &split) &&
            (strchr("bBL", operand->letter) || split.dim == (operand->letter == 'c'))) {
            lead_with(call, operand->value->tensor, split);
            return true;
        }
    }
    return false;
}

/* With a single row, a rank's strides would not say where the others' go. */
static bool is_long_enough(int64_t length, int64_t rows)
{
    return rows > 0 && length % rows == 0 && rows / hvd_policy.size * (length / rows) > 1;
}

/* All operands are whole. The samples most likely lie one after the other in the first one's memory. */
static bool choose_lead(Call *call)
{
    const Operand *operand = call->operands;
    while (operand < call->operands + call->count && !strchr("rc", operand->letter))
        operand++;
    size_t dim = operand < call->operands + call->count && operand->letter == 'c';
    Tensor tensor = operand < call->operands + call->count ? operand->value->tensor : NULL;
    if (!tensor || !hvd_tensor_count(tensor) || dimensions_of(tensor) < 2 ||
        (dim && hvd_torch.strides(tensor).items[0] != 1))
        return false;
    int64_t length = hvd_tensor_size(tensor, dim), batch = hvd_lockstep_batch_size();
    int64_t rows = is_long_enough(length, batch) ? batch : length;
    lead_with(call, tensor, (HvdSplit){dim, rows});
    return is_long_enough(length, rows);
}

static bool has_split(Tensor tensor, int dim, int64_t rows)
{
    HvdSplit split;
    return hvd_sharded_split(tensor, &split) && (int)split.dim == dim && split.rows == rows;
}

static int place(const Call *call, const Operand *operand)
{
    Tensor tensor = operand->value->tensor;
    int from_end = dimensions_of(tensor) - (call->dimensions - call->dim);
    int dim = strchr("rc", operand->letter) ? operand->letter == 'c' : from_end;
    int64_t length = dim < 0 ? 1 : hvd_tensor_size(tensor, (size_t)dim);
    if (strchr("wW", operand->letter) || (operand->letter == 'b' && length == 1))
        return WHOLE;
    if (strchr("pP", operand->letter))
        return hvd_sharded_is_partial(tensor) ? PARTIAL : UNFIT;
    bool is_alike = operand->letter != 'L' || dimensions_of(tensor) == call->dimensions;
    bool can_write = operand->letter != 'B' || has_split(tensor, dim, call->rows);
    return length == call->length && is_alike && can_write ? dim : UNFIT;
}

static int place_after_reduction(const Call *call, const HvdVector *dims, bool keeps)
{
    int dim = call->dim;
    if (!dims || dims->begin == dims->end)
        return PARTIAL;
    for (const HvdValue *item = dims->begin; item != dims->end; item++) {
        int64_t reduced = item->integer < 0 ? item->integer + call->dimensions : item->integer;
        if (reduced == call->dim)
            return PARTIAL;
        dim -= !keeps && reduced < call->dim;
    }
    return dim;
}

static bool allows(Call *call, char letter, HvdValue *value)
{
    const HvdVector *list = hvd_value_list(value);
    size_t items = list ? HVD_VECTOR_LENGTH(list, HvdValue) : 0;
    switch (letter) {
    case 'd':
        return value->integer != call->dim && value->integer + call->dimensions != call->dim;
    case 'D':
        return value->integer > 0;
    case 'f':
        return !value->flag;
    case 'F':
        return value->tag == HVD_TAG_NONE || hvd_type_is_real(value->integer);
    case 'n':
        return (int)items < call->dimensions;
    case 'N':
        return value->integer == call->length;
    case 's':
        return items && hvd_use_count(value->object) == 1 && hvd_values(list)->integer == call->length;
    case 'a':
    case 'A':
        call->reduced_to = place_after_reduction(call, list, value[1].flag);
        return letter == 'a' || call->reduced_to != PARTIAL;
    default:
        return true;
    }
}

static Tensor own_part(const Call *call, const Operand *operand)
{
    Tensor tensor = operand->value->tensor;
    if (operand->dim == PARTIAL || (operand->dim >= 0 && has_split(tensor, operand->dim, call->rows)))
        return hvd_sharded_part(tensor);
    /* A weight has a guard of its own. What is computed from the batch is suspect once a batch has differed.
     */
    bool is_weight =
        operand->dim == WHOLE && hvd_torch.requires_grad(tensor) && !hvd_lockstep_have_differed();
    bool is_trusted = is_weight || operand->letter == 'W';
    OWNED Tensor whole = is_trusted ? hvd_tensor_share(tensor) : hvd_lockstep_equalise(tensor);
    return operand->dim == WHOLE ? hvd_tensor_share(whole)
                                 : hvd_sharded_cut(whole, (HvdSplit){(size_t)operand->dim, call->rows});
}

/* An operand may be a view of another one. Gathering it must not leave the other's part behind. */
static bool gather_misfits(Call *call, int64_t site)
{
    bool gathered = false;
    for (const Operand *operand = call->operands; operand < call->operands + call->count; operand++) {
        Tensor tensor = operand->value->tensor;
        if (operand->dim != PARTIAL && !has_split(tensor, operand->dim, call->rows))
            gathered |= hvd_sharded_gather(tensor, site);
    }
    return gathered;
}

static bool place_all(Call *call)
{
    for (Operand *operand = call->operands; operand < call->operands + call->count; operand++)
        if ((operand->dim = place(call, operand)) == UNFIT)
            return false;
    return true;
}

/* The program's own numbers go into every rank's rows, so they must be the same. */
static void expect_numbers(const HvdVector *stack)
{
    for (const HvdValue *value = stack->begin; value != stack->end; value++)
        if (value->tag == HVD_TAG_DOUBLE)
            hvd_shards_expect(hvd_digest(0, &(float){(float)value->real}, sizeof(float)));
}

static void substitute(Call *call, const char *letters, HvdValue *values)
{
    for (const Operand *operand = call->operands; operand < call->operands + call->count; operand++) {
        Tensor part = own_part(call, operand);
        if (strchr("BP", operand->letter))
            call->written = hvd_tensor_share(operand->value->tensor);
        hvd_tensor_drop(&operand->value->tensor);
        operand->value->tensor = part;
    }
    for (size_t i = 0; letters[i]; i++) {
        HvdValue *size = letters[i] == 's' ? hvd_values(hvd_value_list(&values[i])) : &values[i];
        if (strchr("sN", letters[i]))
            size->integer = hvd_sharded_own_length(call->length, call->rows);
    }
}

static Tensor whole_result(const Call *call, char letter, Tensor result)
{
    int from_end = dimensions_of(result) - (call->dimensions - call->dim);
    int dim = letter == 'a' ? call->reduced_to : letter == 'b' ? from_end : letter == 'p' ? PARTIAL : 0;
    if (letter == 'w' || letter == 'B')
        return hvd_tensor_share(letter == 'w' ? result : call->written);
    if (dim == PARTIAL)
        return hvd_sharded_from_term(result);
    if (hvd_tensor_size(result, (size_t)dim) != hvd_sharded_own_length(call->length, call->rows))
        hvd_torch_refuse("an operator of this libtorch has a result of another shape than the shim expects");
    return hvd_sharded_from_rows(result, (HvdSplit){(size_t)dim, call->rows}, call->length);
}

static void end_call(Call *call)
{
    hvd_tensor_drop(&call->written);
}

bool hvd_rule_apply(const HvdRule *rule, const HvdOperation *operation, bool begins, int64_t site)
{
    HvdValue *values = hvd_values(operation->stack);
    HVD_FINALLY(end_call) Call call;
    call.count = 0;
    call.written = NULL;
    call.length = call.rows = call.dim = call.dimensions = call.reduced_to = 0;
    /* In another version the operator may have more arguments. And TorchScript has its own below them. */
    if (HVD_VECTOR_LENGTH(operation->stack, HvdValue) != strlen(rule->arguments) ||
        !list_operands(&call, rule->arguments, values) ||
        !(begins ? choose_lead(&call) : find_lead(&call, rule)))
        return false;
    for (size_t i = 0; rule->arguments[i]; i++)
        if (!allows(&call, rule->arguments[i], &values[i]))
            return false;
    if (!place_all(&call) || (gather_misfits(&call, site) && !place_all(&call)))
        return false;
    UNSEEN;
    hvd_site_enter(site);
    expect_numbers(operation->stack);
    if (rule->is_heavy)
        hvd_lockstep_note_work(hvd_tensor_count(call.operands[rule->arguments[0] == 'b'].value->tensor),
                               call.rows, true);
    substitute(&call, rule->arguments, values);
    if (rule->run)
        rule->run(operation, call.length);
    else
        hvd_operation_run(operation);
    values = hvd_values(operation->stack);
    for (size_t i = 0; rule->results[i]; i++) {
        OWNED Tensor result = hvd_value_tensor(&values[i]);
        if (result)
            values[i].tensor = whole_result(&call, rule->results[i], result);
    }
    return true;
}
