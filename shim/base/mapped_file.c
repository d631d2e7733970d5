#include "shim/base/mapped_file.h"
#include "shim/base/file_io.h"

#include <sys/mman.h>

void *hvd_map_file(const char *path, size_t bytes, bool create)
{
    int fd = open(path, O_RDWR | O_CLOEXEC | (create ? O_CREAT : 0), 0600);
    if (fd < 0)
        return NULL;
    /* Reserving the blocks keeps a full disk from causing SIGBUS. posix_fallocate could overwrite a peer's
     * data. */
    bool sized = !create || fallocate(fd, 0, 0, (off_t)bytes) == 0 ||
                 (errno == EOPNOTSUPP && ftruncate(fd, (off_t)bytes) == 0);
    void *memory = sized ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) : MAP_FAILED;
    hvd_close(fd);
    return memory == MAP_FAILED ? NULL : memory;
}
