/* Whether the shim can see a program's file calls, by its ELF headers. */
#include "intercept/libc/internal.h"
#include "intercept/libc/tracer/tracer.h"

#include <elf.h>
#include <sys/param.h>

#if defined(__x86_64__)
#define MACHINE EM_X86_64
#else
#define MACHINE EM_AARCH64
#endif

enum { MOST_SEGMENTS = 32 };

/* Go's own linker and the system's both keep this section. */
static bool is_go(int fd, const Elf64_Ehdr *header)
{
    static const char wanted[] = ".go.buildinfo";
    char names[4096];
    Elf64_Shdr table;
    if (pread(fd, &table, sizeof table, (off_t)(header->e_shoff + header->e_shstrndx * sizeof table)) !=
        sizeof table)
        return false;
    ssize_t length = pread(fd, names, MIN(table.sh_size, sizeof names), (off_t)table.sh_offset);
    return header->e_shnum && length > 0 && memmem(names, (size_t)length, wanted, sizeof wanted);
}

static HvdProgramKind kind_of_elf(int fd, const Elf64_Ehdr *header)
{
    Elf64_Phdr segments[MOST_SEGMENTS];
    struct stat status;
    if (header->e_ident[EI_CLASS] != ELFCLASS64 || header->e_machine != MACHINE)
        return HVD_PROGRAM_FOREIGN;
    ssize_t bytes =
        pread(fd, segments, MIN(header->e_phnum * sizeof *segments, sizeof segments), (off_t)header->e_phoff);
    bool has_loader = false, is_library = false;
    for (ssize_t i = 0; i < bytes / (ssize_t)sizeof *segments; i++) {
        Elf64_Dyn entry;
        has_loader |= segments[i].p_type == PT_INTERP;
        /* The loader itself can be run, and then preloads us. Unlike a static program, it has a name. */
        for (size_t at = 0; !has_loader && segments[i].p_type == PT_DYNAMIC && at < segments[i].p_filesz;
             at += sizeof entry)
            is_library |=
                pread(fd, &entry, sizeof entry, (off_t)(segments[i].p_offset + at)) == sizeof entry &&
                entry.d_tag == DT_SONAME;
    }
    bool changes_user = fstat(fd, &status) == 0 && ((status.st_mode & S_ISUID && status.st_uid != getuid()) ||
                                                    (status.st_mode & S_ISGID && status.st_gid != getgid()));
    if (changes_user && hvd_files_are_real())
        return HVD_PROGRAM_SETUID;
    return (has_loader || is_library) && !is_go(fd, header) ? HVD_PROGRAM_DYNAMIC : HVD_PROGRAM_STATIC;
}

HvdProgramKind hvd_program_kind(const char *path)
{
    union {
        Elf64_Ehdr elf;
        char text[256];
    } start;
    HvdProgramKind kind = HVD_PROGRAM_DYNAMIC;
    for (int depth = 0; path && depth < 4; depth++) {
        int fd = open(path, O_RDONLY | O_CLOEXEC);
        ssize_t length = fd < 0 ? -1 : pread(fd, &start, sizeof start - 1, 0);
        path = NULL;
        if (length >= (ssize_t)sizeof start.elf && !memcmp(start.text, ELFMAG, SELFMAG)) {
            kind = kind_of_elf(fd, &start.elf);
        } else if (length > 2 && !strncmp(start.text, "#!", 2)) {
            start.text[length] = '\0';
            char *interpreter = start.text + 2 + strspn(start.text + 2, " \t");
            interpreter[strcspn(interpreter, " \t\n")] = '\0';
            path = interpreter;
        }
        hvd_close(fd);
    }
    return kind;
}
