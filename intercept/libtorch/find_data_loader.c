/* Finds the data loader around a sampler. It is a template inside the program, with no function to ask. */
#include "intercept/libtorch/internal.h"

#include <fcntl.h>
#include <unistd.h>

/* A sampler is its loader's last member, about this far from its start. */
enum { USUAL_DISTANCE = 480, SEARCHED_BYTES = 2048, NAME_BYTES = 40 };

typedef struct {
    const void *const *methods;
    HvdLoaderOptions options;
} Loader;

/* Reads memory through a pipe, so that an invalid address gives an error and not a crash. */
static bool peek(const int pipe[2], void *to, const void *from, size_t bytes)
{
    ssize_t written = write(pipe[1], from, bytes);
    return written > 0 && read(pipe[0], to, (size_t)written) == (ssize_t)bytes;
}

static bool is_loader(const int pipe[2], const char *place)
{
    Loader loader;
    const char *const *type_info, *name;
    char text[NAME_BYTES + 1] = "";
    return peek(pipe, &loader, place, sizeof loader) && loader.options.batch_size - 1 < UINT32_MAX &&
           loader.options.workers <= UINT16_MAX && loader.options.max_jobs <= UINT32_MAX &&
           loader.options.in_order <= 1 && loader.options.drop_last <= 1 && loader.methods &&
           peek(pipe, &type_info, loader.methods - 1, sizeof type_info) && type_info &&
           peek(pipe, &name, type_info + 1, sizeof name) && peek(pipe, text, name, NAME_BYTES) &&
           strstr(text, "N5torch4data19StatelessDataLoaderI");
}

bool hvd_loader_find(void *sampler, HvdLoaderOptions **options)
{
    int ends[2];
    *options = NULL;
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0)
        return false;
    size_t distance = sizeof(Loader);
    while (distance <= SEARCHED_BYTES && !is_loader(ends, (char *)sampler - distance))
        distance += sizeof(void *);
    close(ends[0]);
    close(ends[1]);
    if (distance <= USUAL_DISTANCE)
        *options = &((Loader *)((char *)sampler - distance))->options;
    return distance <= USUAL_DISTANCE || distance > SEARCHED_BYTES;
}
