#include "shim/base/elf_file.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* The linker's name for this program's own header. */
extern const ElfW(Ehdr) own_header __asm__("__ehdr_start") __attribute__((visibility("hidden")));

static const char damaged[] = "is a truncated or corrupt ELF file";

static const void *bytes_at(const HvdElf *elf, size_t offset, size_t size)
{
    return offset <= elf->size && size <= elf->size - offset ? elf->bytes + offset : NULL;
}

static const void *table_at(const HvdElf *elf, size_t offset, size_t size)
{
    return offset % sizeof(ElfW(Addr)) ? NULL : bytes_at(elf, offset, size);
}

static const char *text_at(const HvdElf *elf, size_t offset, size_t size)
{
    const char *text = bytes_at(elf, offset, size);
    return text && size && !text[size - 1] ? text : NULL;
}

static const char *read_headers(HvdElf *elf)
{
    const ElfW(Ehdr) *header = table_at(elf, 0, sizeof *header);
    if (!header || memcmp(header->e_ident, ELFMAG, SELFMAG) != 0)
        return damaged;
    elf->is_foreign = header->e_ident[EI_CLASS] != own_header.e_ident[EI_CLASS] ||
                      header->e_ident[EI_DATA] != own_header.e_ident[EI_DATA] ||
                      header->e_machine != own_header.e_machine;
    if (elf->is_foreign)
        return NULL;
    if (header->e_type != ET_EXEC && header->e_type != ET_DYN)
        return "is an ELF file, but not a program";
    const ElfW(Phdr) *parts = table_at(elf, header->e_phoff, header->e_phnum * sizeof *parts);
    if (!parts || !header->e_phnum || header->e_phentsize != sizeof *parts)
        return damaged;
    for (const ElfW(Phdr) *part = parts; part < parts + header->e_phnum; part++) {
        if (part->p_type == PT_LOAD && !bytes_at(elf, part->p_offset, part->p_filesz))
            return damaged;
        if (part->p_type == PT_INTERP && !(elf->loader = text_at(elf, part->p_offset, part->p_filesz)))
            return damaged;
    }
    /* A program runs without section headers, so their absence is no flaw. */
    elf->sections = table_at(elf, header->e_shoff, header->e_shnum * sizeof *elf->sections);
    elf->section_count = elf->sections ? header->e_shnum : 0;
    return NULL;
}

const char *hvd_elf_open(HvdElf *elf, const char *path)
{
    struct stat status;
    *elf = (HvdElf){0};
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return errno == ENOENT ? "does not exist" : "cannot be read";
    void *bytes =
        fstat(fd, &status) ? MAP_FAILED : mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    close(fd);
    if (bytes == MAP_FAILED)
        return "cannot be read";
    *elf = (HvdElf){.bytes = bytes, .size = (size_t)status.st_size};
    const char *flaw = read_headers(elf);
    if (flaw)
        hvd_elf_close(elf);
    return flaw;
}

void hvd_elf_close(HvdElf *elf)
{
    munmap((void *)elf->bytes, elf->size);
}

typedef struct {
    const char *pattern; /* or NULL, for the function at `address` */
    uintptr_t address;
    bool is_defined, is_dynamic;
} Query;

static bool matches(const Query *query, const ElfW(Sym) * symbol, const char *name)
{
    if (!query->pattern)
        return ELF64_ST_TYPE(symbol->st_info) == STT_FUNC &&
               query->address - symbol->st_value < symbol->st_size;
    return (symbol->st_shndx != SHN_UNDEF) == query->is_defined && fnmatch(query->pattern, name, 0) == 0;
}

static const char *find_symbol(const HvdElf *elf, Query query)
{
    for (size_t i = 0; i < elf->section_count; i++) {
        const ElfW(Shdr) *section = &elf->sections[i];
        bool is_searched =
            section->sh_type == SHT_DYNSYM || (section->sh_type == SHT_SYMTAB && !query.is_dynamic);
        if (!is_searched || section->sh_link >= elf->section_count)
            continue;
        const ElfW(Shdr) *strings = &elf->sections[section->sh_link];
        const ElfW(Sym) *symbols = table_at(elf, section->sh_offset, section->sh_size);
        const char *names = text_at(elf, strings->sh_offset, strings->sh_size);
        for (size_t at = 0; symbols && names && at < section->sh_size / sizeof *symbols; at++)
            if (symbols[at].st_name < strings->sh_size &&
                matches(&query, &symbols[at], names + symbols[at].st_name))
                return names + symbols[at].st_name;
    }
    return NULL;
}

const char *hvd_elf_function_at(const HvdElf *elf, uintptr_t address)
{
    return find_symbol(elf, (Query){.address = address});
}

bool hvd_elf_imports(const HvdElf *elf, const char *pattern)
{
    if (elf->section_count)
        return find_symbol(elf, (Query){pattern, .is_dynamic = true});
    /* Without section headers, settle for finding the name anywhere in the file. */
    pattern += *pattern == '*';
    return memmem(elf->bytes, elf->size, pattern, strcspn(pattern, "*"));
}

bool hvd_elf_defines(const HvdElf *elf, const char *pattern)
{
    return find_symbol(elf, (Query){pattern, .is_defined = true});
}

bool hvd_elf_holds(const HvdElf *elf, const char *text)
{
    return memmem(elf->bytes, elf->size, text, strlen(text));
}
