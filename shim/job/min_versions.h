/* The oldest frameworks that `distribute` follows. */
#pragma once

/* A message if this version of the Python package is too old. NULL if it is fine or cannot be parsed. */
const char *hvd_why_too_old(const char *package, const char *version);
