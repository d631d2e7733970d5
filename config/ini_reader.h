/* Parses the syntax of an INI file. load.c gives the keys their meaning. */
#pragma once

typedef struct {
    void (*entry)(void *context, int line, const char *section, const char *name, const char *value);
    void (*error)(void *context, int line, const char *message);
    void *context;
} HvdIniEvents;

/* Takes text from hvd_text_read, and overwrites it. Values arrive without quotes and comments. */
void hvd_ini_parse(char *text, const HvdIniEvents *events);
