#pragma once

/* A failure has been logged, once, by the code that understood it. */
typedef enum {
    HVD_OK,
    HVD_PENDING,  /* not finished: ask again */
    HVD_DECLINED, /* nothing was done, on every rank alike: use the real library */
    HVD_FAILED,
} HvdStatus;
