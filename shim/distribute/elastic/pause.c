#include "shim/distribute/elastic/pause.h"
#include "shim/base/env.h"
#include "shim/distribute/elastic/interrupt.h"
#include "shim/job/control_page.h"

#include <stdatomic.h>
#include <unistd.h>

static _Atomic bool has_saved; /* since the last step */
static bool is_due;
static int program;

void hvd_pause_enlist(void)
{
    HvdControlPage *control_page = hvd_control_page();
    if (control_page) {
        control_page->trainer = getpid();
        program = control_page->programs++;
        has_saved |= hvd_env_number(HVD_RESTARTS_VARIABLE) > 0; /* a restarted job is at its checkpoint */
    }
    hvd_interrupts_watch();
    hvd_control_page_notify_agent();
}

int hvd_pause_program(void)
{
    return program;
}

int hvd_pause_is_wanted(void)
{
    return hvd_control_page() && hvd_control_page()->wants_pause;
}

void hvd_pause_note_checkpoint(void)
{
    has_saved = true;
}

int hvd_pause_is_due(void)
{
    return is_due = has_saved && atomic_exchange(&has_saved, false) && hvd_pause_is_wanted();
}

void hvd_pause_hold(void)
{
    if (!is_due)
        return;
    hvd_control_page()->has_paused = true;
    for (hvd_control_page_notify_agent();;)
        pause();
}

void hvd_pause_refuse(void)
{
    if (hvd_control_page())
        hvd_control_page()->is_refused = true;
}
