#include "shim/base/code.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
    HvdCode *code;
    char path[PATH_MAX];
} Search;

static int find_file(struct dl_phdr_info *info, size_t size, void *data)
{
    (void)size;
    Search *search = data;
    HvdCode *code = search->code;
    for (const ElfW(Phdr) *part = info->dlpi_phdr; part < info->dlpi_phdr + info->dlpi_phnum; part++) {
        if (part->p_type != PT_LOAD || code->offset - info->dlpi_addr - part->p_vaddr >= part->p_memsz)
            continue;
        code->offset -= info->dlpi_addr;
        snprintf(search->path, sizeof search->path, "%s",
                 *info->dlpi_name ? info->dlpi_name : "/proc/self/exe");
        snprintf(code->file, sizeof code->file, "%s",
                 *info->dlpi_name ? basename(info->dlpi_name) : program_invocation_short_name);
        return 1;
    }
    return 0;
}

/* The file may have been replaced since it was loaded. */
static bool fits(size_t size, size_t offset, size_t bytes)
{
    return offset <= size && bytes <= size - offset;
}

static void find_function(const char *image, size_t size, HvdCode *code)
{
    const ElfW(Ehdr) *header = (const void *)image;
    if (size < sizeof *header || memcmp(header->e_ident, ELFMAG, SELFMAG) != 0 ||
        !fits(size, header->e_shoff, header->e_shnum * sizeof(ElfW(Shdr))))
        return;
    const ElfW(Shdr) *sections = (const void *)(image + header->e_shoff);
    for (const ElfW(Shdr) *table = sections; table < sections + header->e_shnum; table++) {
        if ((table->sh_type != SHT_SYMTAB && table->sh_type != SHT_DYNSYM) ||
            table->sh_link >= header->e_shnum)
            continue;
        const ElfW(Shdr) *names = &sections[table->sh_link];
        if (!fits(size, table->sh_offset, table->sh_size) || !fits(size, names->sh_offset, names->sh_size))
            continue;
        const ElfW(Sym) *symbol = (const void *)(image + table->sh_offset);
        for (size_t left = table->sh_size / sizeof *symbol; left--; symbol++) {
            if (ELF64_ST_TYPE(symbol->st_info) != STT_FUNC ||
                code->offset - symbol->st_value >= symbol->st_size || symbol->st_name >= names->sh_size)
                continue;
            const char *name = image + names->sh_offset + symbol->st_name;
            snprintf(code->function, sizeof code->function, "%.*s",
                     (int)strnlen(name, names->sh_size - symbol->st_name), name);
            return;
        }
    }
}

void hvd_code_at(uintptr_t address, HvdCode *code)
{
    Search search = {code, ""};
    struct stat status;
    *code = (HvdCode){"?", "?", address};
    int fd = dl_iterate_phdr(find_file, &search) ? open(search.path, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0)
        return;
    char *image = fstat(fd, &status) == 0 ? mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, fd, 0)
                                          : MAP_FAILED;
    close(fd);
    if (image == MAP_FAILED)
        return;
    find_function(image, (size_t)status.st_size, code);
    munmap(image, (size_t)status.st_size);
}
