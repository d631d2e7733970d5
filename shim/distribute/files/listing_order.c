/* Listings for the program. Classes are numbered by them, so every rank gets the entries in the order that
 * rank 0's file system gives. An ordered call has that in its record. For others, rank 0 leaves a note. */
#include "shim/base/digest.h"
#include "shim/base/log.h"
#include "shim/distribute/files/internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* On a shared file system, a change may need this much longer than its count to show. */
#define TIME_FOR_A_CHANGE (10 * HVD_MILLISECOND)

typedef struct {
    char *bytes;
    size_t count;
} Packed;

static Packed pack(const HvdListing *listing)
{
    size_t count = 0;
    for (size_t i = 0; i < listing->count; i++)
        count += listing->entries[i]->d_reclen;
    Packed packed = {malloc(count + 1), 0};
    for (size_t i = 0; packed.bytes && i < listing->count; packed.count += listing->entries[i++]->d_reclen)
        memcpy(packed.bytes + packed.count, listing->entries[i], listing->entries[i]->d_reclen);
    return packed;
}

static bool unpack(Packed packed, HvdListing *listing)
{
    *listing = (HvdListing){0};
    for (size_t at = 0; at < packed.count; at += ((struct dirent64 *)(packed.bytes + at))->d_reclen) {
        if (hvd_listing_add(listing, (struct dirent64 *)(packed.bytes + at)) != 0) {
            hvd_listing_free(listing);
            return false;
        }
    }
    return true;
}

/* A digest of the names that does not depend on their order. */
static uint64_t names_digest(const HvdListing *listing)
{
    uint64_t digest = 0;
    for (size_t i = 0; i < listing->count; i++)
        digest += hvd_digest_text(0, listing->entries[i]->d_name);
    return digest;
}

/* Takes the order of `other` if it has the same names, and frees it in any case. */
static bool reorder(HvdListing *listing, HvdListing *other)
{
    bool is_alike = names_digest(listing) == names_digest(other);
    hvd_listing_free(is_alike ? listing : other);
    if (is_alike)
        *listing = *other;
    return is_alike;
}

static void note_path(const char *name, const HvdListing *listing, char path[PATH_MAX + 64])
{
    snprintf(path, PATH_MAX + 64, "%s/" HVD_ORDER_PREFIX "%llx", hvd_view.home[HVD_LAYER_JOURNAL],
             (unsigned long long)hvd_digest_text(names_digest(listing), name));
}

static bool read_note(const char *path, HvdListing *listing)
{
    struct stat status;
    HvdListing noted;
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    Packed packed = {fstat(fileno(file), &status) == 0 ? malloc((size_t)status.st_size + 1) : NULL, 0};
    bool is_read = packed.bytes && fread(packed.bytes, packed.count = (size_t)status.st_size, 1, file) == 1 &&
                   unpack(packed, &noted) && reorder(listing, &noted);
    free(packed.bytes);
    fclose(file);
    return is_read;
}

/* Writes the order to a file in the journal. The first rank to do so decides, so all agree even if one has
 * given up waiting for rank 0. */
static void leave_note(const char *name, HvdListing *listing)
{
    char path[PATH_MAX + 64], draft[PATH_MAX + 64];
    note_path(name, listing, path);
    snprintf(draft, sizeof draft, "%s/listing-%d-%d", hvd_view.home[HVD_LAYER_JOURNAL],
             hvd_rank_files->plan.rank, (int)gettid());
    Packed packed = pack(listing);
    FILE *file = packed.bytes ? fopen(draft, "we") : NULL;
    bool is_written = file && fwrite(packed.bytes, packed.count, 1, file) == 1;
    if (file && fclose(file) == 0 && is_written && link(draft, path) != 0)
        read_note(path, listing);
    unlink(draft);
    free(packed.bytes);
}

/* Whether rank 0 may yet fill the folder. If it has already made as many changes as this rank, its folder
 * must have another name. */
static bool is_worth_waiting(int64_t waited, int64_t *level_since)
{
    const HvdProgress *first = hvd_channel->ranks;
    if (first->recent_changes < hvd_own_progress()->recent_changes)
        *level_since = waited;
    return first->state == HVD_PEER_RUNNING && !hvd_replay_waits_for_us(0) &&
           waited - *level_since < TIME_FOR_A_CHANGE &&
           (waited < HVD_SECOND || !hvd_replay_is_holding_up(-1)) && !hvd_rank_files->has_given_up_on_order;
}

static void await_order(const HvdNode *node, HvdListing *listing)
{
    char path[PATH_MAX + 64];
    bool may_wait = !hvd_replay_is_ordered() && !hvd_files_are_own() && !hvd_rank_files->plan.has_own_data &&
                    node->layers & HVD_IN(HVD_LAYER_OWN);
    note_path(node->name, listing, path);
    int64_t level_since = 0;
    for (HvdWait wait = {0};; hvd_wait(&wait)) {
        HvdListing real = {0};
        bool is_last_look = !may_wait || !is_worth_waiting(wait.waited, &level_since);
        hvd_revalidate(path);
        if (read_note(path, listing))
            return;
        if (hvd_is_common(node->name))
            hvd_listing_read(HVD_LAYER_REAL, node->name, &real);
        if (reorder(listing, &real))
            return;
        if (is_last_look)
            break;
        if (wait.waited > hvd_rank_files->plan.timeout) {
            hvd_log(HVD_WARNING, "rank 0 has not listed %s in %.0f s, so this rank's order of it holds",
                    node->name, hvd_seconds(wait.waited));
            hvd_rank_files->has_given_up_on_order = true;
        }
    }
    if (may_wait)
        leave_note(node->name, listing);
}

static int list_on_rank_0(int folder, const char *name, uint64_t key, HvdListing *listing)
{
    bool is_changed = hvd_rank_files->changes && hvd_journal_is_kept(name);
    if (!key && !is_changed && faccessat(folder, basename(hvd_view.home[HVD_LAYER_JOURNAL]), F_OK, 0) != 0)
        return 0;
    *listing = (HvdListing){0};
    if (hvd_listing_read(HVD_LAYER_REAL, hvd_descriptor_link(folder).path, listing) != 0) {
        hvd_listing_free(listing);
        return 0;
    }
    if (is_changed && listing->count > 3)
        leave_note(name, listing);
    Packed packed = key ? pack(listing) : (Packed){0};
    if (packed.bytes) {
        hvd_replay_record(HVD_RECORD_QUERY, key, (HvdAnswer){.size = (int64_t)packed.count});
        hvd_replay_send(packed.bytes, packed.count);
    }
    free(packed.bytes);
    return 1;
}

static bool receive(uint64_t key, const char *name, HvdListing *listing)
{
    HvdRecord record;
    if (!hvd_replay_match(key, false, name, &record))
        return false;
    hvd_replay_vote(&record, HVD_VOTE_SAME);
    Packed packed = {malloc((size_t)record.answer.size + 1), (size_t)record.answer.size};
    bool is_whole = packed.bytes && hvd_replay_receive(packed.bytes, packed.count) && unpack(packed, listing);
    free(packed.bytes);
    return is_whole;
}

static int by_name(const void *name, const void *entry)
{
    return strcmp(name, (*(struct dirent64 *const *)entry)->d_name);
}

static bool has(const HvdListing *sorted, const char *name)
{
    return sorted->count && bsearch(name, sorted->entries, sorted->count, sizeof *sorted->entries, by_name);
}

/* Replaces the entries that only rank 0 has by those that only this rank has. Their names are random, or hold
 * a process id. */
static void substitute(const HvdNode *node, HvdListing *theirs)
{
    HvdListing own = {0}, hidden = {0};
    char name[PATH_MAX + NAME_MAX + 2];
    struct stat status;
    hvd_listing_read(HVD_LAYER_OWN, node->name, &own);
    size_t count = theirs->count, kept = 0;
    for (size_t i = 0; i < own.count; i++) {
        const struct dirent64 *entry = own.entries[i];
        snprintf(name, sizeof name, "%s/%s", node->name, entry->d_name);
        bool is_new = entry->d_type != DT_WHT && lstat(name, &status) != 0;
        for (size_t k = 0; is_new && k < count; k++)
            is_new = strcmp(theirs->entries[k]->d_name, entry->d_name) != 0;
        if (is_new)
            hvd_listing_add(theirs, entry);
    }
    if (theirs->count > count)
        hvd_listing_read(HVD_LAYER_JOURNAL, node->name, &hidden);
    bool is_all_hidden = theirs->count > count && hvd_layer_covers(HVD_LAYER_JOURNAL, node->name);
    hvd_listing_sort(&own);
    for (size_t i = 0; i < hidden.count; i++)
        if (hidden.entries[i]->d_type != DT_WHT)
            hidden.entries[i]->d_name[0] = '\0';
    hvd_listing_sort(&hidden);
    for (size_t i = 0; i < theirs->count; i++) {
        const char *entry = theirs->entries[i]->d_name;
        if ((is_all_hidden || has(&hidden, entry)) && !has(&own, entry) && !hvd_is_dots(entry))
            free(theirs->entries[i]);
        else
            theirs->entries[kept++] = theirs->entries[i];
    }
    theirs->count = kept;
    hvd_listing_free(&own);
    hvd_listing_free(&hidden);
}

int hvd_files_list(int folder, HvdListing *listing)
{
    char name[PATH_MAX];
    HvdNode node;
    HvdListing theirs;
    if (hvd_files_folder_name(folder, name) != 0 || hvd_files_is_virtual(name))
        return 0;
    uint64_t key = hvd_replay_is_ordered() ? hvd_key(HVD_OPERATION_LIST, AT_FDCWD, name) : 0;
    if (hvd_view_is_real())
        return list_on_rank_0(folder, name, key, listing);
    bool is_matched = key && receive(key, name, &theirs);
    if (is_matched)
        hvd_copies_drop();
    if (is_matched && !hvd_is_own(AT_FDCWD, name, true, &node)) {
        if (node.layers & HVD_IN(HVD_LAYER_OWN))
            substitute(&node, &theirs);
        *listing = theirs;
        return 1;
    }
    int result = hvd_node_resolve(AT_FDCWD, name, true, &node) != 0 || node.exempt ? 0
                 : hvd_node_list(&node, listing) == 0                              ? 1
                                                                                   : -1;
    if (is_matched && result > 0)
        reorder(listing, &theirs);
    else if (is_matched)
        hvd_listing_free(&theirs);
    else if (result > 0 && !hvd_rank_files->plan.has_leader && node.layers & HVD_IN(HVD_LAYER_OWN))
        hvd_listing_sort(listing); /* no rank has a real folder whose order all could take */
    else if (result > 0 && listing->count > 3 && node.layers != HVD_IN(HVD_LAYER_REAL))
        await_order(&node, listing);
    return result;
}
