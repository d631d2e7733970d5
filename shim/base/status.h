/* The result type of the library's functions. */
#pragma once

/* With HVD_FAILED, the code that understood the failure has already logged it. */
typedef enum {
    HVD_OK,
    HVD_PENDING,  /* not finished: ask again */
    HVD_DECLINED, /* nothing was done, on every rank alike: use the real library */
    HVD_FAILED,
} HvdStatus;
