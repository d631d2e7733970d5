/* The memory that the processes of a job share for the view of files. On one host all ranks map one channel.
 * On several hosts each rank has its own, and host_relay.c copies between them. */
#pragma once

#include "shim/base/clock.h"
#include "shim/distribute/files/files.h"

#include <stdatomic.h>

enum {
    HVD_STREAMS = 16,
    HVD_RECORDS = 2048,
    HVD_FILTER_WORDS = 4096,
    HVD_MOST_COPIES = 64,
    HVD_MOST_PROCESSES = 1024,
    HVD_MOST_PROGRAMS = 1024,
};

/* How one of rank 0's calls went, and what file it found. */
typedef struct {
    uint16_t error, mode;
    uint32_t device;
    uint64_t inode;
    int64_t size, mtime, ctime;
} HvdAnswer;

typedef enum {
    HVD_RECORD_QUERY,  /* a call that only reads */
    HVD_RECORD_CHECK,  /* the same, and rank 0 waits to hear whether the others found that file too */
    HVD_RECORD_CHANGE, /* a call that rank 0 makes once the others have come to it */
    /* The rest continue the record before them. */
    HVD_RECORD_BYTES,
    HVD_RECORD_TOGETHER, /* all ranks were at the call */
    HVD_RECORD_ALONE,    /* some were not */
    HVD_RECORD_AGAIN,    /* one found another file, so all repeat the call */
} HvdRecordKind;

typedef struct {
    uint64_t kind;
    union {
        struct {
            uint64_t key;
            HvdAnswer answer;
        };
        char bytes[48];
    };
} HvdRecord;

typedef struct {
    _Alignas(64) _Atomic uint64_t position; /* 0 while it is being written */
    HvdRecord record;
} HvdRingSlot;

enum { HVD_PROCESS_ENDED = 0, HVD_PROCESS_STARTING = -1 };

/* Where one rank's process is in a stream. */
typedef struct {
    /* The position of the next record, times 4. A vote on the record before is added to that. */
    _Alignas(64) _Atomic uint64_t reached;
    _Atomic uint64_t since; /* the stream's first position, which tells it from earlier ones in this ring */
    _Atomic uint64_t collectives;
    _Atomic pid_t pid;
    /* The fields below are private to the rank. They lie in shared memory so that they outlast an exec. */
    _Atomic bool is_ahead; /* rank 0 has made a change that the others may not have come to */
    uint64_t next, matched, late_until;
    _Atomic uint64_t resume_at;
} HvdCursor;

typedef enum { HVD_PEER_UNHEARD, HVD_PEER_RUNNING, HVD_PEER_ENDED } HvdPeerState;

typedef struct {
    HvdCursor cursors[HVD_STREAMS];
    _Atomic uint64_t state, unordered_changes, wipes;
    _Atomic uint64_t recent_changes; /* unordered changes since all ranks were last at one point */
    /* Rank 0's question in redirect_open_readers.c, or the last that this rank has answered. */
    _Atomic uint64_t readers;
} HvdProgress;

/* A Bloom filter of the last parts of the names in a layer. */
typedef struct {
    _Atomic bool has_links; /* a link can give any path another meaning */
    _Atomic bool has_names;
    _Atomic uint64_t words[HVD_FILTER_WORDS];
} HvdFilter;

typedef struct {
    HvdRingSlot rings[HVD_STREAMS][HVD_RECORDS];
    HvdFilter journal;
    HvdProgress ranks[];
} HvdChannel;

/* A private copy of a file that rank 0 writes at the same point. */
typedef struct {
    _Atomic uint64_t leaf; /* the digest of the name's last part; 0 if the entry is free */
    HvdStream stream;
    pid_t pid;
    int fd;
    ino_t inode, real_inode;
    bool is_certain;      /* rank 0 is known to have opened the real one */
    bool has_readers;     /* descriptors were moved from the real file to the copy */
    bool is_write_locked; /* so nobody outside the job changes the real one */
    int64_t mtime;        /* the real one's, when the two were last alike */
    _Atomic off_t hollow; /* so many bytes at its start have not been copied yet */
} HvdCopy;

/* What the processes of one rank share. */
typedef struct {
    HvdFilesPlan plan;
    int64_t began, began_by_calendar;
    _Atomic uint64_t changes; /* made in this rank's layer, which for rank 0 is the journal */
    _Atomic uint64_t passed;  /* that count, when all ranks were last at one point */
    _Atomic uint64_t sweeps;
    _Atomic bool is_waiting, keeps_own, has_given_up_on_order;
    _Atomic bool is_in_the_way;     /* it has a file open that rank 0 waits to change */
    _Atomic bool has_moved_folders; /* the journal has their first names */
    HvdFilter own;
    _Atomic pid_t pids[HVD_MOST_PROCESSES];
    struct {
        _Atomic uint64_t key, starts;
    } programs[HVD_MOST_PROGRAMS];
    _Atomic int copies_used;
    HvdCopy copies[HVD_MOST_COPIES];
    char copy_names[HVD_MOST_COPIES][PATH_MAX];
} HvdRankFiles;

extern HvdChannel *hvd_channel;
extern HvdRankFiles *hvd_rank_files;

static inline HvdProgress *hvd_own_progress(void)
{
    return &hvd_channel->ranks[hvd_rank_files->plan.rank];
}

/* Maps what hvd_files_create has made. A process that outlives its job gets memory of its own. */
void hvd_channel_open(const char *path);

/* Counts this process among the rank's. */
void hvd_channel_enter(void);

/* Locks the rank's layer: shared to add to it, and exclusive to take things out. Unlocking keeps errno. */
int hvd_layer_lock(int operation);
void hvd_layer_unlock(int lock);

/* Whether a rank has still not shown up, long after the others. */
bool hvd_peer_is_missing(int rank);

typedef struct {
    int64_t last, waited, held_up_since;
} HvdWait;

/* Yields or sleeps briefly, and returns the total wait so far. Time in which the job was suspended does not
 * count. */
int64_t hvd_wait(HvdWait *wait);

uint64_t hvd_leaf_digest(const char *name);
void hvd_filter_add(HvdFilter *filter, const char *name);

static inline bool hvd_filter_may_have(const HvdFilter *filter, uint64_t leaf)
{
    return filter->has_links ||
           (filter->has_names && filter->words[leaf / 64 % HVD_FILTER_WORDS] >> leaf % 64 & 1);
}

/* Needs the exclusive lock. A concurrent reader never misses a name that is in both the old filter and the
 * new. */
void hvd_filter_replace(HvdFilter *filter, const HvdFilter *with);
