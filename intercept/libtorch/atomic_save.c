/* Makes torch::save atomic in an elastic job, and reports the checkpoint. */
#include "intercept/libtorch/internal.h"
#include "shim/bindings/cxx.h"
#include "shim/distribute/elastic/pause.h"

#include <stdio.h>

#define SAVE_TO "_ZN5torch9serialize13OutputArchive7save_toE"
#define SAVE_TO_CXX11 SAVE_TO "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"

typedef struct {
    const char *path, *temporary;
    HvdString string;
    int lock;
    bool has_ended;
} AtomicSave;

static void discard(AtomicSave *save)
{
    if (!save->has_ended)
        hvd_atomic_save_end(save->path, save->temporary, save->lock, false);
    hvd_string_destroy(&save->string);
}

/* In both ABIs, a string begins with the address of its text. */
HVD_HOOK2(void, hvd_save_to, SAVE_TO_CXX11, SAVE_TO "RKSs", void *archive, const char *const *path)
{
    char text[PATH_MAX];
    int lock = hvd_atomic_save_begin(*path, text);
    if (lock < 0) {
        REAL(hvd_save_to)(archive, path);
        hvd_pause_note_checkpoint();
        return;
    }
    HVD_FINALLY(discard) AtomicSave save = {.path = *path, .temporary = text, .lock = lock};
    hvd_string_create(&save.string, hvd_symbol_next(SAVE_TO_CXX11), text);
    REAL(hvd_save_to)(archive, (const char *const *)save.string.words);
    save.has_ended = true;
    int error = hvd_atomic_save_end(*path, text, lock, true);
    if (error && snprintf(text, sizeof text, "cannot write %s: %s", *path, strerror(error)))
        hvd_throw("", text);
    hvd_pause_note_checkpoint();
}
