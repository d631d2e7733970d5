/* A traced program reads a folder: the tracer keeps the view's listing, and hands it out in pieces. */
#include "intercept/libc/internal.h"
#include "intercept/libc/tracer/tracer.h"

/* A folder that the program is reading. */
typedef struct Reading {
    struct Reading *next;
    pid_t process;
    int fd;
    HvdListing listing;
    size_t given;
} Reading;

static Reading *readings;

static pid_t process_of(pid_t thread)
{
    return (pid_t)hvd_tracee_status_field(thread, "\nTgid:", 10, thread);
}

void hvd_traced_forget(pid_t process, int fd)
{
    for (Reading **link = &readings, *reading; (reading = *link);) {
        if (reading->process != process || (fd >= 0 && reading->fd != fd)) {
            link = &reading->next;
            continue;
        }
        *link = reading->next;
        hvd_listing_free(&reading->listing);
        free(reading);
    }
}

static Reading *begin_reading(pid_t thread, pid_t process, int fd)
{
    Reading *reading = calloc(1, sizeof *reading);
    int folder = hvd_tracee_open(thread, fd);
    hvd_files_enter();
    bool is_listed = reading && folder >= 0 && hvd_tracee_shares_our_files(thread) &&
                     hvd_files_list(folder, &reading->listing) > 0;
    hvd_files_leave();
    close(folder);
    if (!is_listed) {
        free(reading);
        return NULL;
    }
    *reading = (Reading){readings, process, fd, reading->listing, 0};
    return readings = reading;
}

void hvd_traced_getdents(HvdTracedCall *call)
{
    pid_t process = process_of(call->thread);
    int fd = (int)call->arguments[0];
    Reading *reading = readings;
    while (reading && (reading->process != process || reading->fd != fd))
        reading = reading->next;
    if (!reading && !(reading = begin_reading(call->thread, process, fd)))
        return;
    size_t done = 0;
    for (; reading->given < reading->listing.count; reading->given++) {
        const struct dirent64 *entry = reading->listing.entries[reading->given];
        if (done + entry->d_reclen > (unsigned)call->arguments[2])
            break;
        done += hvd_tracee_write(call->thread, call->arguments[1] + done, entry, entry->d_reclen);
    }
    errno = EINVAL;
    hvd_traced_finish(call, done || reading->given == reading->listing.count ? (long)done : -1);
}

void hvd_traced_end_listing(const HvdTracedCall *call)
{
    if (readings)
        hvd_traced_forget(process_of(call->thread), (int)call->arguments[0]);
}
