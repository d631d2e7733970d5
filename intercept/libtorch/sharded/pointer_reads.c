/* Gathers a sharded tensor that the program reads through a pointer, past the dispatcher. We can wrap
 * data_ptr<T>(). The untyped data_ptr() is inline, so only the page fault shows its use. */
#include "intercept/libtorch/sharded/sharded.h"
#include "shim/base/prefault_hook.h"

#include <errno.h>
#include <signal.h>

static struct sigaction programs;

static void on_fault(int number, siginfo_t *details, void *context)
{
    int error = errno;
    bool is_ours = details->si_code == SEGV_ACCERR && hvd_sharded_gather_at(details->si_addr);
    errno = error;
    if (is_ours)
        return;
    if (programs.sa_flags & SA_SIGINFO) {
        programs.sa_sigaction(number, details, context);
        return;
    }
    sigaction(number, &programs, NULL);
    raise(number);
}

static void fill(const void *address)
{
    hvd_sharded_gather_at(address);
}

void hvd_faults_catch(void)
{
    struct sigaction before;
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, &before);
    if (before.sa_sigaction != on_fault)
        programs = before;
    hvd_pages_fill = fill;
}

#define POINTER(function, name)                                                       \
    HVD_INTERPOSE(void *, function, "_ZNK2at10TensorBase" name, const Tensor *tensor) \
    {                                                                                 \
        hvd_sharded_gather(*tensor, 0);                                               \
        return HVD_NEXT(function)(tensor);                                            \
    }
#define POINTERS(type, code)                                                   \
    POINTER(hvd_##type##_pointer, "8data_ptrI" code "EEPT_v")                  \
    POINTER(hvd_##type##_mutable_pointer, "16mutable_data_ptrI" code "EEPT_v") \
    POINTER(hvd_##type##_const_pointer, "14const_data_ptrI" code "EEPKT_v")

POINTERS(float, "f")
POINTERS(double, "d")
POINTERS(half, "N3c104HalfE")
POINTERS(bfloat, "N3c108BFloat16E")
POINTERS(long, "l")
POINTERS(int, "i")
POINTERS(byte, "h")
POINTERS(bool, "b")
