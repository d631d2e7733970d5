/* Applies a rule: replaces each operand by this rank's part, and makes sharded tensors of the results. */
#include "intercept/libtorch/sharded/sharded.h"

enum { MOST_OPERANDS = 64, SAMPLE = 512, WHOLE = -1, PARTIAL = -2, UNFIT = -3 };

typedef struct {
    HvdValue *value;
    char letter;
    int dim; /* the dimension of its rows, or WHOLE, PARTIAL or UNFIT */
} Operand;

typedef struct {
    Operand *operands, *end;
    int64_t length, rows; /* of the dimension that is split; 0 if the operands are terms of a sum */
    int dim, dimensions;  /* where the leading operand has it, and how many it has */
    int reduced_to;       /* where a reduction leaves it, or PARTIAL */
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
    if (call->end == call->operands + MOST_OPERANDS || !hvd_tensor_is_plain(tensor) ||
        hvd_tensor_is_complex(tensor) || dimensions_of(tensor) > HVD_MOST_DIMENSIONS)
        return false;
    *call->end++ = (Operand){value, letter, WHOLE};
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

/* Takes the split from the first operand that is sharded as the rule wants. */
static bool find_lead(Call *call, const HvdRule *rule)
{
    const char *leaders = strchr(rule->arguments, 'r') ? "rc" : "bBL";
    for (const Operand *operand = call->operands; operand < call->end; operand++) {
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

/* Chooses a split when all operands are whole. The samples most likely lie in a row in the first operand. */
static bool choose_lead(Call *call)
{
    const Operand *operand = call->operands;
    while (operand < call->end && !strchr("rc", operand->letter))
        operand++;
    if (operand == call->end)
        return false;
    size_t dim = operand->letter == 'c';
    Tensor tensor = operand->value->tensor;
    if (!hvd_tensor_count(tensor) || dimensions_of(tensor) < 2 ||
        (dim && hvd_torch.strides(tensor).items[0] != 1))
        return false;
    int64_t length = hvd_tensor_size(tensor, dim), batch = hvd_lockstep->batch_size;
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

/* Notes a tensor that may have been computed from a weight and a number that differs between the ranks. */
static void note_derived(Tensor tensor, int64_t site)
{
    if (hvd_torch.is_leaf(&tensor) || hvd_tensor_is_on_gpu(tensor) || !hvd_tensor_is_dense(tensor))
        return;
    HvdArray array = hvd_tensor_array(tensor);
    if (array.type == HVD_F32 || array.type == HVD_F64)
        hvd_operands_note_array(array.data, array.count, array.type, SAMPLE,
                                array.type == HVD_F32 ? 1e-4 : 1e-10, 1e-2, site);
}

static Tensor own_part(const Call *call, const Operand *operand, int64_t site)
{
    Tensor tensor = operand->value->tensor;
    if (operand->dim == PARTIAL || (operand->dim >= 0 && has_split(tensor, operand->dim, call->rows)))
        return hvd_sharded_part(tensor);
    /* Weights are compared elsewhere. But once a batch has differed, a tensor that needs a gradient may have
     * been computed from that batch, and is compared here. */
    bool is_weight = operand->dim == WHOLE && hvd_torch.requires_grad(tensor) && !hvd_lockstep->have_differed;
    bool is_trusted = is_weight || operand->letter == 'W';
    if (is_weight)
        note_derived(tensor, site);
    OWNED Tensor whole = is_trusted ? hvd_tensor_share(tensor) : hvd_lockstep_make_equal(tensor);
    return operand->dim == WHOLE ? hvd_tensor_share(whole)
                                 : hvd_sharded_cut(whole, (HvdSplit){(size_t)operand->dim, call->rows});
}

/* Gathers the operands that are not split as the rule needs. This comes before any part is taken, because an
 * operand may be a view of another. */
static bool gather_misfits(Call *call, int64_t site)
{
    bool gathered = false;
    for (const Operand *operand = call->operands; operand < call->end; operand++) {
        Tensor tensor = operand->value->tensor;
        if (operand->dim != PARTIAL && !has_split(tensor, operand->dim, call->rows))
            gathered |= hvd_sharded_gather(tensor, site);
    }
    return gathered;
}

static bool place_all(Call *call)
{
    for (Operand *operand = call->operands; operand < call->end; operand++)
        if ((operand->dim = place(call, operand)) == UNFIT)
            return false;
    return true;
}

/* The program's own numbers go into every rank's rows, so they must be the same. */
static uint64_t digest_numbers(uint64_t digest, const HvdVector *stack)
{
    for (const HvdValue *value = stack->begin; value != stack->end; value++) {
        if (value->tag == HVD_TAG_DOUBLE)
            digest = hvd_digest(digest, &(float){(float)value->real}, sizeof(float));
        else if (value->tag == HVD_TAG_INT)
            digest = hvd_mix(digest, (uint64_t)value->integer);
        else if (hvd_value_list(value))
            digest = digest_numbers(digest, hvd_value_list(value));
    }
    return digest;
}

static void substitute(Call *call, const char *letters, HvdValue *values, int64_t site)
{
    for (const Operand *operand = call->operands; operand < call->end; operand++) {
        Tensor part = own_part(call, operand, site);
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
    if (letter == 'w')
        return hvd_tensor_share(result);
    if (dim == PARTIAL)
        return hvd_sharded_from_term(result);
    if (hvd_tensor_size(result, (size_t)dim) != hvd_sharded_own_length(call->length, call->rows))
        hvd_torch_refuse("an operator of this libtorch has a result of another shape than the shim expects");
    return hvd_sharded_from_rows(result, (HvdSplit){(size_t)dim, call->rows}, call->length);
}

bool hvd_rule_apply(const HvdRule *rule, const HvdOperation *operation, bool begins, int64_t site)
{
    HvdValue *values = hvd_values(operation->stack);
    Operand operands[MOST_OPERANDS];
    Call call = {.operands = operands, .end = operands};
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
    hvd_operands.digest = digest_numbers(hvd_operands.digest, operation->stack);
    hvd_operands_note(site);
    if (rule->is_heavy)
        hvd_lockstep_note_divided(hvd_tensor_count(operands[rule->arguments[0] == 'b'].value->tensor),
                                  call.rows);
    OWNED Tensor written = rule->results[0] == 'B' ? hvd_tensor_share(hvd_value_tensor(values)) : NULL;
    substitute(&call, rule->arguments, values, site);
    if (rule->run)
        rule->run(operation, call.length);
    else
        hvd_operation_run(operation);
    values = hvd_values(operation->stack);
    for (size_t i = 0; rule->results[i]; i++) {
        OWNED Tensor result = hvd_value_tensor(&values[i]);
        if (result)
            values[i].tensor =
                written ? hvd_tensor_share(written) : whole_result(&call, rule->results[i], result);
    }
    return true;
}
