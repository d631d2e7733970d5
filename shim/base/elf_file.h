/* Reads the headers and symbols of an ELF file. The file may be corrupt, so every offset is checked. */
#pragma once

#include <link.h>
#include <stdbool.h>

typedef struct {
    const char *bytes;
    size_t size;
    bool is_foreign;    /* built for another processor; the fields below are then not set */
    const char *loader; /* NULL for a static program, and for most libraries */
    const ElfW(Shdr) * sections;
    size_t section_count;
} HvdElf;

/* Returns what is wrong with the file, or NULL on success. Close it only after a success. */
const char *hvd_elf_open(HvdElf *elf, const char *path);
void hvd_elf_close(HvdElf *elf);
/* `imports` and `defines` take an fnmatch pattern. `holds` searches the file's bytes. */
bool hvd_elf_imports(const HvdElf *elf, const char *pattern);
bool hvd_elf_defines(const HvdElf *elf, const char *pattern);
bool hvd_elf_holds(const HvdElf *elf, const char *text);
/* The function that covers an address of the file, or NULL. The name is valid until the file is closed. */
const char *hvd_elf_function_at(const HvdElf *elf, uintptr_t address);
