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
                 (uint64_t)header->count, hvd_type_name(header->type), hvd_op_name(header->op));
}

void hvd_header_report_mismatch(const HvdHeader *mine, const HvdHeader *theirs, int their_id)
{
    char ours[128], other[128];
    hvd_header_describe(mine, ours, sizeof ours);
    hvd_header_describe(theirs, other, sizeof other);
    hvd_log(HVD_FATAL, HVD_DISAGREEMENT, ours, their_id, other,
            strcmp(ours, other) ? "" : ". A later call differs; set threshold = 0 in [fusion] to see it");
}
