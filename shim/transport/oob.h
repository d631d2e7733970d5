/* The out-of-band (oob) channel, for messages between the watchdog threads of a set of ranks. Messages must
 * arrive while the program's threads are stuck, so they avoid the program's own traffic. They use a Unix
 * socket on one host, and MPI or a shared folder between hosts. They may arrive in any order, and urgent ones
 * may arrive twice. Only one thread may use a channel. */
#pragma once

#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum { HVD_OOB_MESSAGE_BYTES = 48 * 1024 };

typedef struct {
    uint64_t key; /* equal on the channel's ranks, and never reused */
    int rank, listener;
    _Atomic bool by_mpi;
    char folder[PATH_MAX]; /* empty if none is needed */
    unsigned written;
    bool has_fetched; /* a message has come through the folder, so other ranks see it too */
} HvdOob;

/* `parent` is the directory for the shared folder, or NULL. The folder is created when a message needs it. */
void hvd_oob_open(HvdOob *oob, uint64_t key, int rank, const char *parent);

/* Removes the folders that killed jobs have left beside this channel's folder. */
void hvd_oob_remove_leftovers(const HvdOob *oob);

/* Waits until `deadline` for sent messages to be fetched, and deletes the rest from the folder. */
void hvd_oob_close(HvdOob *oob, int64_t deadline);

/* Deletes the unfetched ones among the `count` messages that were sent from `written` == `first` on. */
void hvd_oob_withdraw(HvdOob *oob, unsigned first, unsigned count);

typedef enum { HVD_OOB_SENT, HVD_OOB_FULL, HVD_OOB_NOBODY } HvdSendStatus;

/* Sends to a rank of this host, and stores that rank's process id in `pid`. */
HvdSendStatus hvd_oob_send_near(HvdOob *oob, int to, const void *message, size_t bytes, pid_t *pid);
/* Sends to another host. An urgent message also goes through the folder if MPI could send it only in the
 * program's next MPI call. */
HvdSendStatus hvd_oob_send_far(HvdOob *oob, int to, const void *message, size_t bytes, bool is_urgent);

/* `message` has room for HVD_OOB_MESSAGE_BYTES. Each returns the size, or 0 if no message is waiting. */
size_t hvd_oob_receive_near(HvdOob *oob, void *message);
size_t hvd_oob_receive_far(HvdOob *oob, void *message, bool reads_folder);

/* oob_mpi.c. Opening is collective. Afterwards the watchdog thread calls MPI directly. */
bool hvd_oob_mpi_open(void *comm);
void hvd_oob_mpi_close(void); /* once it returns, no thread calls MPI for the channel */
HvdSendStatus hvd_oob_mpi_send(int to, const void *message, size_t bytes);
size_t hvd_oob_mpi_receive(void *message);
bool hvd_oob_mpi_is_sending(void);

/* Once this returns, the watchdog thread only queues messages, and the program's threads move them: each
 * calls hvd_oob_mpi_serve when it can, if hvd_oob_mpi_is_due is set. */
void hvd_oob_mpi_stop_direct_calls(void);
bool hvd_oob_mpi_is_direct(void);
extern _Atomic bool hvd_oob_mpi_is_due;
void hvd_oob_mpi_serve(void);

/* Makes the calling thread, which may call MPI, move the channel's messages whenever it waits for the
 * watchdog thread. */
void hvd_oob_mpi_lend_thread(void);
void hvd_oob_mpi_serve_if_lent(void);
bool hvd_oob_mpi_is_prompt(void); /* whether messages move without waiting for the program's MPI calls */

void hvd_mpi_gather_number(void *comm, int64_t mine, int64_t *all);
