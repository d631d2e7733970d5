/* The header of a collective: a few bytes that travel with the data and are merged across the ranks. It
 * detects ranks that disagree, and carries a vote without extra messages. */
#pragma once

#include "shim/collective/tensor.h"

#include <stdint.h>

typedef struct {
    uint64_t key;            /* a hash of the count, type and operation of every tensor in the collective */
    uint64_t params_id : 16; /* the id of the autotuner's parameters; merged by maximum */
    uint64_t rounding : 2;   /* the newest tensor's rounding mode; merged by maximum */
    uint64_t count : 46;     /* with `type`, `op` and `fused`: describes the first tensor in messages */
    uint32_t least;          /* how many posted tensors a rank holds; merged by minimum */
    uint8_t type, op;
    bool fused;
    bool veto; /* merged by or */
} HvdHeader;

/* Extends a header, which starts as zeros, by one tensor. */
static inline void hvd_header_add(HvdHeader *header, const HvdTensor *tensor)
{
    if (header->key) {
        header->fused = true;
    } else {
        header->count = tensor->count;
        header->type = (uint8_t)tensor->type;
        header->op = (uint8_t)tensor->op;
    }
    /* A program that changes its rounding mode while a call is pending cannot tell which mode that call gets.
     * So the newest tensor's mode is valid for all tensors of the collective. */
    header->rounding = tensor->rounding;
    uint64_t key =
        (header->key + (tensor->count << 8 | tensor->type << 3 | tensor->op) + 1) * 0x9e3779b97f4a7c15U;
    header->key = key ^ key >> 29;
}

/* "4096 x f32, sum" */
void hvd_header_describe(const HvdHeader *header, char *out, size_t size);

#define HVD_DISAGREEMENT                                                                                \
    "ranks disagree on an allreduce: this one has (%s) and rank %d has (%s); every rank must pass the " \
    "same counts, types and operations, in the same order%s"

void hvd_header_report_mismatch(const HvdHeader *mine, const HvdHeader *theirs, int their_id);

static inline HvdStatus hvd_header_merge(HvdHeader *mine, const HvdHeader *theirs, int their_id)
{
    if (mine->key != theirs->key) {
        hvd_header_report_mismatch(mine, theirs, their_id);
        return HVD_FAILED;
    }
    mine->least = theirs->least < mine->least ? theirs->least : mine->least;
    mine->params_id = theirs->params_id > mine->params_id ? theirs->params_id : mine->params_id;
    mine->rounding = theirs->rounding > mine->rounding ? theirs->rounding : mine->rounding;
    mine->veto |= theirs->veto;
    return HVD_OK;
}
