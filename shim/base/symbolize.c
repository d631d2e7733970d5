#include "shim/base/symbolize.h"
#include "shim/base/elf_file.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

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

void hvd_symbolize(uintptr_t address, HvdCode *code)
{
    Search search = {code, ""};
    HvdElf elf;
    *code = (HvdCode){"?", "?", address};
    if (!dl_iterate_phdr(find_file, &search) || hvd_elf_open(&elf, search.path))
        return;
    const char *name = hvd_elf_function_at(&elf, code->offset);
    snprintf(code->function, sizeof code->function, "%s", name ? name : "?");
    hvd_elf_close(&elf);
}
