/* The argument of the two CUDA kernels. It is passed by value, so a launch needs no copy to the device. */
#pragma once

#include <stdint.h>

enum {
    HVD_UNIT_BYTES = 16, /* one buffer access; each tensor starts a unit, and is padded with zeros */
    HVD_BLOCK_THREADS = 256,
    HVD_THREAD_UNITS = 4,
    HVD_BLOCK_UNITS = HVD_BLOCK_THREADS * HVD_THREAD_UNITS,
    HVD_LAUNCH_SEGMENTS = 250, /* a kernel's arguments may take 4 KiB */
};

/* How a value is converted between tensor and buffer. */
typedef enum {
    HVD_FORM_COPY,
    HVD_FORM_SCALE_F16,
    HVD_FORM_SCALE_BF16,
    HVD_FORM_SCALE_F32,
    HVD_FORM_SCALE_F64,
    HVD_FORM_FROM_F16, /* these two store 16-bit tensors as f32 */
    HVD_FORM_FROM_BF16,
    HVD_FORM_AS_F16, /* these two store f32 tensors as 16-bit values */
    HVD_FORM_AS_BF16,
} HvdForm;

typedef struct {
    char *tensor;
    uint32_t first_unit, bytes; /* the tensor's bytes, above 0 */
} HvdPackSegment;

typedef struct {
    char *buffer;
    double factor;
    uint32_t form, units, count;
    HvdPackSegment segments[HVD_LAUNCH_SEGMENTS];
} HvdLaunch;
