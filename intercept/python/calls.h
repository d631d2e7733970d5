#pragma once

/* The address of a function or variable that the adapter uses, or NULL. They are not exported. */
void *hvd_python_lookup(const char *name);
