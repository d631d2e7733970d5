/* Reads an ELF file, and trusts none of its offsets. */
#include "launch/doctor.h"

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
    /* A program runs without these. */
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

static bool has_symbol(const HvdElf *elf, unsigned table, bool defined, const char *pattern)
{
    for (size_t i = 0; i < elf->section_count; i++) {
        const ElfW(Shdr) *section = &elf->sections[i];
        if (section->sh_type != table || section->sh_link >= elf->section_count)
            continue;
        const ElfW(Shdr) *strings = &elf->sections[section->sh_link];
        const ElfW(Sym) *symbols = table_at(elf, section->sh_offset, section->sh_size);
        const char *names = text_at(elf, strings->sh_offset, strings->sh_size);
        for (size_t at = 0; symbols && names && at < section->sh_size / sizeof *symbols; at++)
            if ((symbols[at].st_shndx != SHN_UNDEF) == defined && symbols[at].st_name < strings->sh_size &&
                fnmatch(pattern, names + symbols[at].st_name, 0) == 0)
                return true;
    }
    return false;
}

bool hvd_elf_imports(const HvdElf *elf, const char *pattern)
{
    if (elf->section_count)
        return has_symbol(elf, SHT_DYNSYM, false, pattern);
    /* Without section headers, the name's presence has to do. */
    pattern += *pattern == '*';
    return memmem(elf->bytes, elf->size, pattern, strcspn(pattern, "*"));
}

bool hvd_elf_defines(const HvdElf *elf, const char *pattern)
{
    return has_symbol(elf, SHT_DYNSYM, true, pattern) || has_symbol(elf, SHT_SYMTAB, true, pattern);
}

bool hvd_elf_holds(const HvdElf *elf, const char *text)
{
    return memmem(elf->bytes, elf->size, text, strlen(text));
}
