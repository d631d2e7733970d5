/* Lists of GPUs, as CUDA_VISIBLE_DEVICES writes them. */
#pragma once

#include "shim/bindings/cuda.h"

#define HVD_VISIBLE_GPUS "CUDA_VISIBLE_DEVICES"

enum { HVD_GPU_NAME_BYTES = 64, HVD_GPU_LIST_BYTES = HVD_MOST_DEVICES * HVD_GPU_NAME_BYTES };

/* A name is a number, or a UUID behind "GPU-" or "MIG-". */
typedef struct {
    int count;
    char names[HVD_MOST_DEVICES][HVD_GPU_NAME_BYTES];
} HvdGpuList;

/* gpu_list.c. An empty or negative entry ends the list. */
void hvd_gpu_list_read(HvdGpuList *list, const char *text);
void hvd_gpu_list_write(const HvdGpuList *list, char text[HVD_GPU_LIST_BYTES]);
bool hvd_gpu_list_has(const HvdGpuList *list, const char *name);
/* Does nothing if the list has the name already. */
void hvd_gpu_list_add(HvdGpuList *list, const char *name);

typedef enum { HVD_DRIVER_ANSWERED, HVD_DRIVER_UNUSABLE, HVD_DRIVER_SILENT } HvdDriverState;

/* gpu_probe.c. The GPUs that the driver finds when the variable has the value `visible`, or is unset if that
 * is NULL. They are numbered from 0, except that a MIG instance is named by its UUID. */
HvdDriverState hvd_gpu_probe(const char *visible, HvdGpuList *found);
