/* Loaded before libtorch, this stands in for a version whose tensors keep their sizes in another way. */
#include <stddef.h>

typedef struct {
    const long *items;
    size_t count;
} Sizes;

Sizes sizes(void) __asm__("_ZNK3c1010TensorImpl12sizes_customEv");

Sizes sizes(void)
{
    return (Sizes){NULL, 0};
}
