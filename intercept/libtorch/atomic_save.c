/* torch::save, in an elastic job. */
#include "intercept/libtorch/internal.h"
#include "shim/base/cxx.h"
#include "shim/replica/pause.h"

#include <stdio.h>

#define SAVE_TO "_ZN5torch9serialize13OutputArchive7save_toE"
#define SAVE_TO_CXX11 SAVE_TO "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"

typedef struct {
    const char *path;
    char text[PATH_MAX];
    HvdString string;
    int lock;
    bool has_ended;
} Draft;

static void discard(Draft *draft)
{
    if (!draft->has_ended)
        hvd_draft_end(draft->path, draft->text, draft->lock, false);
    hvd_string_destroy(&draft->string);
}

/* In both ABIs, a string begins with the address of its text. */
HVD_HOOK2(void, hvd_save_to, SAVE_TO_CXX11, SAVE_TO "RKSs", void *archive, const char *const *path)
{
    char text[PATH_MAX];
    int lock = hvd_draft_begin(*path, text);
    if (lock < 0) {
        REAL(hvd_save_to)(archive, path);
        hvd_pause_note_checkpoint();
        return;
    }
    HVD_FINALLY(discard) Draft draft = {.path = *path, .lock = lock};
    hvd_string_create(&draft.string, hvd_symbol_next(SAVE_TO_CXX11), memcpy(draft.text, text, sizeof text));
    REAL(hvd_save_to)(archive, (const char *const *)draft.string.words);
    draft.has_ended = true;
    int error = hvd_draft_end(*path, text, lock, true);
    if (error && snprintf(text, sizeof text, "cannot write %s: %s", *path, strerror(error)))
        hvd_throw("", text);
    hvd_pause_note_checkpoint();
}
