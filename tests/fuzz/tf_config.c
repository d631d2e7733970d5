/* TF_CONFIG is refused with a reason, or gives a rank of its job. */
#include "shim/lifecycle/startup.h"
#include "tests/fuzz/input.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = as_text(data, size);
    HvdIdentity job;
    uint64_t key = 0;
    const char *why = hvd_tf_config_read(text, size % 2, &job, &key);
    assert(why ? *why : job.rank >= 0 && job.rank < job.size && job.size <= 1024);
    free(text);
    return 0;
}
