/* Finds what Python or a shell is about to run, from its arguments. */
#pragma once

#include <stdbool.h>

typedef struct {
    char **arg;    /* the argument that holds `name` */
    char *name;    /* the script, module or code; NULL if there is none */
    char option;   /* 'c' for code, 'm' for a module, or 0 for a script */
    char flags[8]; /* those of Python's flags that change where it finds modules */
} HvdScript;

HvdScript hvd_interpreter_script(char **argv, bool is_python);
