/* The warning that a job divides little or none of its work, with the reason. */
#include "shim/distribute/elastic/interrupt.h"
#include "shim/distribute/internal.h"
#include "shim/job/control_page.h"

#include <stdio.h>

static char reason_not_sharded[512];

void hvd_loader_note_not_sharded(const char *why)
{
    snprintf(reason_not_sharded, sizeof reason_not_sharded, "%s", why);
}

/* Why most of a program with sharded tensors has run whole, or NULL if it has not. */
static const char *why_not_sharded(void)
{
    const HvdTraining *done = &hvd_training;
    const HvdSite *site = hvd_report_next_gather(done, NULL);
    if (done->work ? 2 * done->divided_work >= done->work : 2 * done->divided_passes >= done->passes)
        return NULL;
    if (site)
        snprintf(reason_not_sharded, sizeof reason_not_sharded,
                 "%s gathers the batch, and what follows runs whole", site->line);
    return *reason_not_sharded ? reason_not_sharded
                               : "no batch comes from a data loader, or enters a module as a tensor";
}

void hvd_advise(void)
{
    static bool advised;
    const char *why = reason_not_sharded;
    if (advised || hvd_interrupted() || hvd_whole_is_requested() || hvd_connection->rank ||
        hvd_policy.size == 1)
        return;
    if (hvd_control_page() && hvd_training.passes <= 1) /* an elastic job may have resumed at its end */
        return;
    if (hvd_current->has_shards) {
        if (!(why = why_not_sharded()))
            return;
    } else if (!hvd_training.passes)
        why = "the program has run no backward pass";
    else if (hvd_ranks_own_data() && hvd_current->uniform && hvd_training.passes > 1)
        why = hvd_policy.partition == HVD_PARTITION_RESEED
                  ? "all ranks draw the same batches; a generator of the program's own has a fixed seed, and "
                    "needs HVDSHIM_RANK added"
                  : "all ranks take the same batches; with partition = off in [data], the program must "
                    "divide them by HVDSHIM_RANK";
    else if (2 * hvd_training.divided_passes >= hvd_training.passes || (hvd_training.divided_passes && !*why))
        return;
    else if (!*why)
        why = hvd_loaders->steps > 1
                  ? "no data loader has fed more than one backward pass"
                  : "no batch comes from a data loader; if the program draws its own at random, set "
                    "partition = reseed in [data]";
    advised = true;
    bool some = (hvd_training.divided_passes || hvd_training.divided_work) && !hvd_ranks_own_data();
    hvd_log(HVD_WARNING, "every rank does %s the work, so %s is gained: %s", some ? "most of" : "all",
            some ? "little" : "none", why);
}
