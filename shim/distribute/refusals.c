/* Programs that N ranks cannot run as one process would, whatever their framework. */
#include "shim/distribute/internal.h"

#include <stdio.h>

int hvd_refuse_distributed(const char *deed)
{
    char why[512];
    snprintf(why, sizeof why, HVD_DISTRIBUTED_ALREADY("%s"), deed);
    return hvd_distribute_refuse(why);
}

int hvd_refuse_second_order(void)
{
    return hvd_distribute_refuse(
        "the program takes gradients for an inner step, a penalty or a Jacobian, which may be "
        "meant for the batch or for each sample, and so cannot be followed; with partition = alternate in "
        "[data] each rank takes them on its own batch");
}

int hvd_check_step(int64_t in_backward, int64_t has_unseen_gradients)
{
    if (in_backward)
        return hvd_distribute_refuse(
            "an optimizer steps inside backward(), before the ranks have added up their "
            "gradients, which cannot be followed");
    if (has_unseen_gradients)
        return hvd_distribute_refuse(
            "an optimizer uses gradients that did not come from backward() or autograd's "
            "grad(), which cannot be followed");
    return 0;
}

int hvd_check_trained(int64_t rows)
{
    if (!hvd_is_slice_size(rows))
        return 0;
    return hvd_distribute_refuse(
        "the program optimizes a tensor with a row for each sample of the batch, which "
        "cannot be told from a weight that all ranks share");
}
