/* The oldest frameworks that `distribute` follows. */
#pragma once

/* NULL if that version of the Python package will do, or cannot be read. */
const char *hvd_why_too_old(const char *package, const char *version);
