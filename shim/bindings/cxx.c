#include "shim/bindings/cxx.h"
#include "shim/base/symbol.h"
#include "shim/base/thread.h"

#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>

#define CXX11_STRING "_ZNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE"

enum { EXCEPTION_BYTES = 64 };

static void *runtime(const char *name)
{
    void *_Atomic found = NULL;
    return hvd_symbol_resolve(&found, name);
}

void hvd_string_create(HvdString *string, bool is_cxx11, const char *text)
{
    void (*construct)(void *, const char *, const void *allocator) =
        runtime(is_cxx11 ? CXX11_STRING "C1EPKcRKS3_" : "_ZNSsC1EPKcRKSaIcE");
    string->is_cxx11 = is_cxx11;
    construct(string->words, text, "");
}

void hvd_string_destroy(HvdString *string)
{
    ((void (*)(void *))runtime(string->is_cxx11 ? CXX11_STRING "D1Ev" : "_ZNSsD1Ev"))(string->words);
}

const char *hvd_class_name(const void *object)
{
    const char *const *type_info = (*(const void *const *const *)object)[-1];
    return type_info ? type_info[1] : "";
}

void hvd_throw(const char *subclass, const char *message)
{
    void *type = hvd_symbol_find(subclass);
    void *error = ((void *(*)(size_t))runtime("__cxa_allocate_exception"))(EXCEPTION_BYTES);
    ((void (*)(void *, const char *))runtime("_ZNSt13runtime_errorC1EPKc"))(error, message);
    ((void (*)(void *, void *, void *))runtime("__cxa_throw"))(
        error, type ? type : runtime("_ZTISt13runtime_error"), runtime("_ZNSt13runtime_errorD1Ev"));
    abort();
}

/* C has no catch. But after a frame's clean-ups, the compiler passes the exception to hvd_resume, which can
 * discard it and longjmp back to hvd_try. `catcher` holds the jump's target from the clean-up until then. */
static HVD_TLS jmp_buf *catcher;

static void catch_in(jmp_buf **landing)
{
    catcher = *landing;
}

/* Not inlined, so that the jump lands in a frame that has not been unwound. */
__attribute__((noinline)) static void call_guarded(void (*function)(void *), void *context, jmp_buf *target)
{
    HVD_FINALLY(catch_in) jmp_buf *landing = target;
    function(context);
    landing = NULL;
}

bool hvd_try(void (*function)(void *context), void *context)
{
    jmp_buf landing;
    if (setjmp(landing))
        return false;
    call_guarded(function, context, &landing);
    return true;
}

/* Code that uses HVD_FINALLY calls these two functions. Linking them from libgcc_s would load that library
 * into every process, so they are looked up at run time. */
int hvd_personality(int version, int actions, uint64_t kind, void *error,
                    void *context) __asm__("__gcc_personality_v0");
void hvd_resume(void *error) __asm__("_Unwind_Resume");

int hvd_personality(int version, int actions, uint64_t kind, void *error, void *context)
{
    static void *_Atomic cache;
    return ((__typeof__(hvd_personality) *)hvd_symbol_real(&cache, "__gcc_personality_v0"))(
        version, actions, kind, error, context);
}

void hvd_resume(void *error)
{
    static void *_Atomic cache;
    jmp_buf *landing = catcher;
    catcher = NULL;
    if (landing) {
        ((void *(*)(void *))runtime("__cxa_begin_catch"))(error);
        ((void (*)(void))runtime("__cxa_end_catch"))();
        longjmp(*landing, 1);
    }
    ((__typeof__(hvd_resume) *)hvd_symbol_real(&cache, "_Unwind_Resume"))(error);
    abort();
}
