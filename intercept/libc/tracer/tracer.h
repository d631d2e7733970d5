/* Static programs and those written in Go make their system calls themselves. A tracer stops them at each
 * call on a path, and makes it in the view. It does so on rank 0 too, for the record and the journal. */
#pragma once

#include "shim/distribute/files/files.h"

#include <sys/types.h>

typedef enum {
    HVD_PROGRAM_DYNAMIC, /* or anything else that needs no special treatment */
    HVD_PROGRAM_STATIC,
    HVD_PROGRAM_SETUID, /* only on rank 0, since the others cannot gain privileges */
    HVD_PROGRAM_FOREIGN,
} HvdProgramKind;

/* program_kind.c. For a script, it returns the interpreter's kind. Call inside the view. */
HvdProgramKind hvd_program_kind(const char *path);

enum { HVD_CALL_ARGUMENTS = 6 };

/* A system call that a thread is about to make. */
typedef struct {
    pid_t thread;
    long number;
    uint64_t arguments[HVD_CALL_ARGUMENTS];
    /* What the tracer makes of it. */
    enum { HVD_CALL_PASSED, HVD_CALL_DONE, HVD_CALL_REDIRECTED } outcome;
    long result;
    int replaced; /* the argument that is to point at `bytes`, which may be followed by changed ones */
    char bytes[PATH_MAX];
    int held;    /* a descriptor of ours that those bytes name, or -1 */
    mode_t mode; /* to give that file afterwards, or 0 */
} HvdTracedCall;

/* calls.c */
void hvd_traced_call(HvdTracedCall *call);
/* Answers the call with `result`, or with errno if that is negative. The second also copies `bytes` out. */
void hvd_traced_finish(HvdTracedCall *call, long result);
void hvd_traced_finish_with(HvdTracedCall *call, long result, uint64_t address, const void *bytes,
                            size_t count);
void hvd_traced_redirect(HvdTracedCall *call, int argument, const char *path);
int hvd_tracee_open(pid_t thread, int fd); /* with O_PATH */
bool hvd_tracee_shares_our_files(pid_t thread);
long hvd_tracee_status_field(pid_t thread, const char *name, int base, long otherwise);

/* path_calls.c */
void hvd_traced_path_call(HvdTracedCall *call);
void hvd_traced_call_end(HvdTracedCall *call);

/* getdents.c */
void hvd_traced_getdents(HvdTracedCall *call);
void hvd_traced_end_listing(const HvdTracedCall *call);
void hvd_traced_forget(pid_t process, int fd); /* frees the listing of `fd`, or all of the process's for -1 */

/* tracer.c. These return the bytes that they have copied. */
size_t hvd_tracee_read(pid_t thread, uint64_t address, void *bytes, size_t count);
size_t hvd_tracee_write(pid_t thread, uint64_t address, const void *bytes, size_t count);
