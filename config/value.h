/* Parses and formats the value of a setting. */
#pragma once

#include "config/config.h"

enum { HVD_WHY_MAX = 256 };

/* Stores the value. On failure it leaves the setting unchanged, and explains the mistake in `why`. */
bool hvd_value_parse(const HvdKey *key, const char *text, HvdConfig *config, char why[HVD_WHY_MAX]);

/* Text that hvd_value_parse reads back as the same value. */
void hvd_value_format(const HvdKey *key, const HvdConfig *config, char *out, size_t size);

/* Escapes each % in a path, and returns `text`. An overlong path stays too long, so parsing refuses it. */
const char *hvd_value_literal_path(const char *path, char text[PATH_MAX + 2]);

/* Describes what a key accepts, as in "none, fp16 or bf16". */
void hvd_value_describe(const HvdKey *key, char *out, size_t size);

/* Whether the text is a number without a unit. */
bool hvd_value_is_bare_number(const char *text);
