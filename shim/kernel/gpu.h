/* Packing tensors into a buffer on a GPU, and back. The calls need the device's context to be current. */
#pragma once

#include "shim/bindings/nccl.h"
#include "shim/kernel/types.h"

typedef struct {
    CuContext context;
    CuFunction pack, unpack;
} HvdGpu;

typedef struct {
    const void *input;
    void *output;
    size_t count;
} HvdPiece;

/* Tensors of one type, one after the other in a buffer. */
typedef struct {
    const HvdPiece *pieces;
    size_t length;
    HvdType type, packed_type; /* if they differ, one is f32 and the other a 16-bit float */
    char *buffer;              /* aligned to 16 bytes */
} HvdPacking;

/* Loads the kernels onto a device, once, which may mean compiling them. NULL on failure. */
const HvdGpu *hvd_gpu_open(int ordinal);

/* The room that a tensor takes in the buffer. */
size_t hvd_gpu_room(size_t count, HvdType packed_type);

/* For a real type of 32 bits or more, a 16-bit float, or bytes. */
NcclType hvd_nccl_type(HvdType type);

/* A factor other than 1 needs a real floating-point type. */
bool hvd_gpu_pack(const HvdGpu *gpu, const HvdPacking *packing, double factor, CuStream stream);
bool hvd_gpu_unpack(const HvdGpu *gpu, const HvdPacking *packing, double factor, CuStream stream);
