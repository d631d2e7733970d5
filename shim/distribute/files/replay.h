/* Rank 0 records its file calls, and the other ranks look theirs up in the record.
 *
 * A stream holds the calls of one thread of one of rank 0's processes, and the corresponding process of each
 * other rank reads it. A call's key is a digest of its operation and path. Ranks may differ in some calls,
 * such as those on temporary files. So the lookup works like a diff: it skips calls that only rank 0 made,
 * and gives up on a call that rank 0 did not make. All but the first function need hvd_replay_is_ordered().
 */
#pragma once

#include "shim/distribute/files/shared_state.h"

/* Whether this thread's calls belong to a stream. */
bool hvd_replay_is_ordered(void);
HvdStream hvd_replay_stream(void);

typedef enum { HVD_VOTE_NONE, HVD_VOTE_SAME, HVD_VOTE_DIFFERENT } HvdVote;

/* Rank 0. `what` is a path, for the warning about a late rank. */
void hvd_replay_record(HvdRecordKind kind, uint64_t key, HvdAnswer answer);
void hvd_replay_send(const void *bytes, size_t count);
/* Records a check or a change, and waits for the votes. Rank 0 must then record the outcome. Without `what`,
 * the others are known to be on their way, and may take any time. */
HvdVote hvd_replay_propose(HvdRecordKind kind, uint64_t key, HvdAnswer answer, const char *what);

/* For the other ranks. After a match, call hvd_replay_vote, which lets rank 0 go on. It returns the outcome.
 * After a change, `record` then holds rank 0's result. */
bool hvd_replay_match(uint64_t key, bool is_change, const char *what, HvdRecord *record);
HvdRecordKind hvd_replay_vote(HvdRecord *record, HvdVote vote);
bool hvd_replay_receive(void *bytes, size_t count);

/* For all ranks: replaces `answer` by rank 0's, if rank 0 has made the same call. Returns whether it did. */
bool hvd_replay_share(uint64_t key, const char *what, HvdAnswer *answer);

/* Returns whether all ranks have reached this modifying call; `name` is the file that it changes, or NULL. If
 * so, rank 0 makes the call and records HVD_RECORD_TOGETHER, and the others return with that record's answer.
 */
bool hvd_replay_gather(uint64_t key, const char *what, const char *name, HvdAnswer *answer);

/* For all ranks: waits until all have come here. */
void hvd_replay_barrier(uint64_t key);

/* Whether `rank` is in a collective that this rank has not entered. */
bool hvd_replay_waits_for_us(int rank);

/* Whether rank 0 is ahead of this rank in some other stream. That stream's process here is then probably
 * waiting for the caller. `other_than` is a ring to leave out, or -1. */
bool hvd_replay_is_holding_up(int other_than);

/* replay_stream_assignment.c */
HvdCursor *hvd_stream_cursor(HvdStream stream, int rank);
void hvd_stream_claim(HvdStream stream);
bool hvd_stream_has_ended(HvdStream stream, int rank);
bool hvd_stream_is_free(int ring);
/* Call this when all ranks are at the same point of this process's stream. */
void hvd_stream_settle(void);

/* A seqlock: a read that overlaps a write returns 0 instead of the record's position. */
void hvd_ring_write(HvdRingSlot *slot, uint64_t position, const HvdRecord *record);
uint64_t hvd_ring_read(const HvdRingSlot *slot, HvdRecord *record);
