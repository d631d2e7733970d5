/* The out-of-band channel over MPI. Messages wait in an outbox and an inbox, which a thread that may call MPI
 * serves: the watchdog thread, or else one of the program's threads. */
#include "shim/base/thread.h"
#include "shim/bindings/mpi.h"
#include "shim/transport/oob.h"

#include <string.h>
#include <sys/mman.h>

enum { MOST_UNSENT_BYTES = 16 << 20, MOST_IN_A_ROW = 256 };

/* A queued message. It is allocated with mmap, because the program may be stuck in malloc. */
typedef struct Message {
    struct Message *next;
    MpiHandle request;
    int peer;
    size_t bytes;
    char data[];
} Message;

typedef struct {
    Message *first, *last;
} Queue;

_Atomic bool hvd_oob_mpi_is_due;

static _Atomic bool is_direct = true, is_lent;
static HVD_TLS bool is_lender;
static _Atomic size_t unsent_bytes;

static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;
static Queue outbox, inbox;

/* Held during all calls to MPI. MPI's progress loop may re-enter this file, so `serve` uses trylock. */
static pthread_mutex_t mpi_lock = PTHREAD_MUTEX_INITIALIZER;
static MpiHandle own_comm;
static Message *sending, *arriving;

static Message *message_create(int peer, size_t bytes)
{
    Message *message =
        mmap(NULL, sizeof *message + bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (message == MAP_FAILED)
        return NULL;
    *message = (Message){.peer = peer, .bytes = bytes};
    return message;
}

static void message_destroy(Message *message)
{
    munmap(message, sizeof *message + message->bytes);
}

static void push(Queue *queue, Message *message)
{
    pthread_mutex_lock(&queue_lock);
    *(queue->first ? &queue->last->next : &queue->first) = message;
    queue->last = message;
    pthread_mutex_unlock(&queue_lock);
}

static Message *pop(Queue *queue)
{
    pthread_mutex_lock(&queue_lock);
    Message *message = queue->first;
    if (message)
        queue->first = message->next;
    pthread_mutex_unlock(&queue_lock);
    return message;
}

bool hvd_oob_mpi_open(void *comm)
{
    MpiHandle copy = NULL;
    if (hvd_mpi.Comm_dup(comm, &copy) || hvd_mpi.Comm_set_errhandler(copy, hvd_mpi.errors_return))
        return false;
    own_comm = copy;
    return true;
}

void hvd_oob_mpi_close(void)
{
    pthread_mutex_lock(&mpi_lock);
    own_comm = NULL;
    pthread_mutex_unlock(&mpi_lock);
}

static bool has_ended(Message *message)
{
    int done = 0;
    return !message->request ||
           hvd_mpi.Test(&message->request, &done, hvd_mpi.no_status) != HVD_MPI_SUCCESS || done;
}

static void advance_sends(void)
{
    for (Message *message; (message = pop(&outbox)); sending = message) {
        if (hvd_mpi.Isend(message->data, (int)message->bytes, hvd_mpi.byte, message->peer, 0, own_comm,
                          &message->request))
            message->request = NULL;
        message->next = sending;
    }
    for (Message **link = &sending, *message; (message = *link);) {
        if (!has_ended(message)) {
            link = &message->next;
            continue;
        }
        *link = message->next;
        unsent_bytes -= message->bytes;
        message_destroy(message);
    }
}

static Message *begin_receive(void)
{
    /* Open MPI polls its sockets only in some iterations of its progress loop. */
    enum { TURNS = 16 };
    MpiStatus status = {0};
    int found = 0, bytes = 0;
    for (int turn = 0; !found && turn < TURNS; turn++)
        hvd_mpi.Iprobe(hvd_mpi.any_source, 0, own_comm, &found, &status);
    if (!found || hvd_mpi.Get_count(&status, hvd_mpi.byte, &bytes) || bytes < 0 ||
        bytes > HVD_OOB_MESSAGE_BYTES)
        return NULL;
    Message *message = message_create(status.words[hvd_mpi.source_word], (size_t)bytes);
    if (!message ||
        !hvd_mpi.Irecv(message->data, bytes, hvd_mpi.byte, message->peer, 0, own_comm, &message->request))
        return message;
    message_destroy(message);
    return NULL;
}

static void advance_receives(void)
{
    for (int count = 0; count < MOST_IN_A_ROW; count++) {
        if (!arriving)
            arriving = begin_receive();
        if (!arriving || !has_ended(arriving))
            return;
        push(&inbox, arriving);
        arriving = NULL;
    }
}

static void serve(bool is_own_thread)
{
    if (pthread_mutex_trylock(&mpi_lock))
        return;
    hvd_oob_mpi_is_due = false;
    if (own_comm && (is_direct || !is_own_thread)) {
        advance_sends();
        advance_receives();
    }
    pthread_mutex_unlock(&mpi_lock);
}

void hvd_oob_mpi_serve(void)
{
    serve(false);
}

static void ask_for_service(void)
{
    if (is_direct)
        serve(true);
    else
        hvd_oob_mpi_is_due = true;
}

void hvd_oob_mpi_stop_direct_calls(void)
{
    pthread_mutex_lock(&mpi_lock);
    is_direct = false;
    pthread_mutex_unlock(&mpi_lock);
}

bool hvd_oob_mpi_is_direct(void)
{
    return is_direct;
}

void hvd_oob_mpi_lend_thread(void)
{
    is_lent = is_lender = true;
}

void hvd_oob_mpi_serve_if_lent(void)
{
    if (is_lender && hvd_oob_mpi_is_due)
        hvd_oob_mpi_serve();
}

bool hvd_oob_mpi_is_prompt(void)
{
    return is_direct || is_lent;
}

bool hvd_oob_mpi_is_sending(void)
{
    ask_for_service();
    return unsent_bytes;
}

HvdSendStatus hvd_oob_mpi_send(int to, const void *data, size_t bytes)
{
    /* The timeline's long messages must leave room for a stall query. */
    bool has_room = unsent_bytes + bytes * 64 <= MOST_UNSENT_BYTES;
    Message *message = has_room ? message_create(to, bytes) : NULL;
    if (!message)
        return HVD_OOB_FULL;
    memcpy(message->data, data, bytes);
    unsent_bytes += bytes;
    push(&outbox, message);
    ask_for_service();
    return HVD_OOB_SENT;
}

size_t hvd_oob_mpi_receive(void *data)
{
    ask_for_service();
    Message *message = pop(&inbox);
    if (!message)
        return 0;
    size_t bytes = message->bytes;
    memcpy(data, message->data, bytes);
    message_destroy(message);
    return bytes;
}

void hvd_mpi_gather_number(void *comm, int64_t mine, int64_t *all)
{
    hvd_mpi.Allgather(&mine, sizeof mine, hvd_mpi.byte, all, sizeof mine, hvd_mpi.byte, comm);
}
