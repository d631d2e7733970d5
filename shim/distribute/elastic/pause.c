#include "shim/replica/pause.h"
#include "shim/base/slate.h"
#include "shim/base/variable.h"
#include "shim/replica/interrupt.h"

#include <stdatomic.h>
#include <unistd.h>

static _Atomic bool has_saved; /* since the last step */
static bool is_due;
static int program;

void hvd_pause_enlist(void)
{
    HvdSlate *slate = hvd_slate();
    if (slate) {
        slate->trainer = getpid();
        program = slate->programs++;
        has_saved |= hvd_variable_number(HVD_RESTARTS_VARIABLE) > 0; /* it is where it has resumed */
    }
    hvd_interrupts_watch();
    hvd_slate_ring();
}

int hvd_pause_program(void)
{
    return program;
}

int hvd_pause_is_wanted(void)
{
    return hvd_slate() && hvd_slate()->wants_pause;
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
    hvd_slate()->has_paused = true;
    for (hvd_slate_ring();;)
        pause();
}

void hvd_pause_refuse(void)
{
    if (hvd_slate())
        hvd_slate()->is_refused = true;
}
