#include "shim/collective/header.h"
#include "shim/base/log.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

void hvd_header_describe(const HvdHeader *header, char *out, size_t size)
{
    if (!header->key || header->type >= HVD_TYPE_COUNT || header->op >= HVD_OP_COUNT)
        snprintf(out, size, "nonblocking calls");
    else
        snprintf(out, size, "%s%" PRIu64 " x %s, %s", header->fused ? "fused calls that begin with " : "",
                 header->count, hvd_type_name(header->type), hvd_op_name(header->op));
}

void hvd_header_report_mismatch(const HvdHeader *mine, const HvdHeader *theirs, int their_id)
{
    char ours[128], other[128];
    hvd_header_describe(mine, ours, sizeof ours);
    hvd_header_describe(theirs, other, sizeof other);
    hvd_log(
        HVD_FATAL,
        "ranks disagree on an allreduce: this one has (%s) and rank %d has (%s); every rank must pass the "
        "same counts, types and operations, in the same order%s",
        ours, their_id, other,
        strcmp(ours, other) ? "" : ". A later call differs; set threshold = 0 in [fusion] to see it");
}
