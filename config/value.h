/* Values as text, in both directions. */
#pragma once

#include "config/config.h"

enum { HVD_WHY_MAX = 256 };

/* Stores the value, or leaves the setting as it was and says what is wrong. */
bool hvd_value_parse(const HvdKey *key, const char *text, HvdConfig *config, char why[HVD_WHY_MAX]);

/* Text that hvd_value_parse reads back as the same value. */
void hvd_value_format(const HvdKey *key, const HvdConfig *config, char *out, size_t size);

/* Doubles each percent sign. A path that is too long stays so. Returns `text`. */
const char *hvd_value_literal_path(const char *path, char text[PATH_MAX + 2]);

/* What a key accepts, for people: "none, fp16 or bf16". */
void hvd_value_describe(const HvdKey *key, char *out, size_t size);
