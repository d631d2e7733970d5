#include "shim/lifecycle/gpu_list.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void hvd_gpu_list_read(HvdGpuList *list, const char *text)
{
    for (list->count = 0; list->count < HVD_MOST_DEVICES; text++) {
        text += strspn(text, " +");
        size_t length = strcspn(text, ",");
        if (!length || *text == '-')
            return;
        char *name = list->names[list->count++];
        if (isdigit((unsigned char)*text)) /* the driver ignores what follows a number */
            snprintf(name, HVD_GPU_NAME_BYTES, "%ld", strtol(text, NULL, 10));
        else
            snprintf(name, HVD_GPU_NAME_BYTES, "%.*s", (int)length, text);
        if (!*(text += length))
            return;
    }
}

void hvd_gpu_list_write(const HvdGpuList *list, char text[HVD_GPU_LIST_BYTES])
{
    *text = '\0';
    for (int i = 0; i < list->count; i++)
        text = stpcpy(stpcpy(text, i ? "," : ""), list->names[i]);
}

bool hvd_gpu_list_has(const HvdGpuList *list, const char *name)
{
    for (int i = 0; i < list->count; i++)
        if (!strcmp(list->names[i], name))
            return true;
    return false;
}

void hvd_gpu_list_add(HvdGpuList *list, const char *name)
{
    if (list->count < HVD_MOST_DEVICES && !hvd_gpu_list_has(list, name))
        stpcpy(list->names[list->count++], name);
}
