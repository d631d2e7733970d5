/* Letters between the watch threads of a set of ranks. They must arrive while the program's threads are
 * stuck, so they keep apart from its traffic: a Unix socket on one host, and between hosts MPI or else a
 * shared folder. They may come in any order. One thread uses a post. */
#pragma once

#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum { HVD_LETTER_BYTES = 48 * 1024 };

typedef struct {
    uint64_t key; /* the same on these ranks, and never used again */
    int rank, listener;
    _Atomic bool by_mpi;
    char folder[PATH_MAX]; /* empty if none is needed */
    unsigned written;
} HvdPost;

/* `parent` is where the folder would be, or NULL. It is made only when a letter needs it. */
void hvd_post_open(HvdPost *post, uint64_t key, int rank, const char *parent);

/* Takes back the letters that nobody has fetched from the folder by the deadline. */
void hvd_post_close(HvdPost *post, int64_t deadline);

typedef enum { HVD_POST_SENT, HVD_POST_FULL, HVD_POST_NOBODY } HvdDelivery;

/* To a rank of this host, whose process then goes to `pid`. */
HvdDelivery hvd_post_send_near(HvdPost *post, int to, const void *letter, size_t bytes, pid_t *pid);
HvdDelivery hvd_post_send_far(HvdPost *post, int to, const void *letter, size_t bytes);

/* Into room for HVD_LETTER_BYTES. Each returns the size, or 0 if there is none. */
size_t hvd_post_receive_near(HvdPost *post, void *letter);
size_t hvd_post_receive_far(HvdPost *post, void *letter);

/* mpi_post.c. Opening is collective, and needs MPI_THREAD_MULTIPLE. */
bool hvd_mpi_post_open(void *comm);
HvdDelivery hvd_mpi_post_send(int to, const void *letter, size_t bytes);
size_t hvd_mpi_post_receive(void *letter);
bool hvd_mpi_post_is_sending(void);
void hvd_mpi_gather_number(void *comm, int64_t mine, int64_t *all);
