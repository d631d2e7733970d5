/* Compiles only if shim/bindings/unwind.h agrees with libunwind's header. */
#define UNW_LOCAL_ONLY
#include "shim/bindings/unwind.h"

#include <libunwind.h>

_Static_assert(sizeof(HvdUnwindCursor) >= sizeof(unw_cursor_t), "the cursor");
_Static_assert(_Alignof(HvdUnwindCursor) >= _Alignof(unw_cursor_t), "its alignment");
_Static_assert((int)HVD_UNWIND_IP == (int)UNW_REG_IP, "the register");
_Static_assert((int)HVD_UNWIND_FROM_SIGNAL == (int)UNW_INIT_SIGNAL_FRAME, "the flag");

#define HvdUnwindCursor unw_cursor_t
#define HvdUnwindContext unw_context_t
#define CHECK(name, ...) _Static_assert(_Generic(&unw_##name, int (*)(__VA_ARGS__) : 1, default : 0), #name);
HVD_UNWIND_FUNCTIONS(CHECK)
