#include "shim/job/min_versions.h"

#include <stdlib.h>
#include <string.h>

#define OLDEST(package, name, major, minor)                                                 \
    {                                                                                       \
        package, major, minor, "`distribute` needs " name " " #major "." #minor " or later" \
    }

const char *hvd_why_too_old(const char *package, const char *version)
{
    static const struct {
        const char *package;
        long major, minor;
        const char *why;
    } oldest[] = {OLDEST("torch", "PyTorch", 2, 1), OLDEST("tensorflow", "TensorFlow", 2, 16),
                  OLDEST("keras", "Keras", 3, 8)};
    for (size_t i = 0; version && i < sizeof oldest / sizeof *oldest; i++) {
        char *end;
        long major = strtol(version, &end, 10);
        if (!strcmp(package, oldest[i].package) && *end == '.' &&
            (major == oldest[i].major ? strtol(end + 1, NULL, 10) < oldest[i].minor
                                      : major < oldest[i].major))
            return oldest[i].why;
    }
    return NULL;
}
