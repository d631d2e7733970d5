/* Who this process is, according to its launcher. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    int rank, size;
} HvdIdentity;

/* Rank 0 of 1 if no launcher's variables are set. */
HvdIdentity hvd_identity_from_launcher(void);

/* The same, and the place among the ranks of this host. */
void hvd_identity_find_launcher(HvdIdentity *job, HvdIdentity *host);

/* Equal for the processes of one host. */
uint64_t hvd_identity_host(void);

/* Equal on the ranks of one job, and different from job to job. */
uint64_t hvd_identity_job_key(void);

/* Puts the launcher's variables where a script does not look, and back. */
void hvd_identity_hide(void);
void hvd_identity_reveal(void);

/* Sets HVDSHIM_RANK and HVDSHIM_SIZE for the program. */
void hvd_identity_publish(HvdIdentity identity);

/* Makes a configured path absolute, and replaces %r, %j, %% and a leading "~/". False if it does not fit. */
bool hvd_identity_expand_path(HvdIdentity identity, const char *pattern, char *out, size_t size);
