/* Helpers for calling, from C, a library that was built with libstdc++. Nothing is linked: any process that
 * reaches this code has already loaded the C++ runtime. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Runs `function(&variable)` at the end of the scope, also when a C++ exception passes through. */
#define HVD_FINALLY(function) __attribute__((cleanup(function), unused))

/* A std::vector. */
typedef struct {
    void *begin, *end, *limit;
} HvdVector;

#define HVD_VECTOR_LENGTH(vector, Item) ((size_t)((Item *)(vector)->end - (Item *)(vector)->begin))

/* A std::function. `invoke` gets the function itself, and each argument by address. */
typedef struct {
    void *state[2], *manage, *invoke;
} HvdFunction;

/* The return type for a C++ function that returns a one-pointer object, such as a unique_ptr. C++ returns
 * such objects through memory, and C does the same for a structure of this size. */
typedef struct {
    void *pointer, *unused[2];
} HvdReturned;

/* Room for a std::string of either of libstdc++'s two ABIs. It must not be moved. */
typedef struct {
    void *words[4];
    bool is_cxx11;
} HvdString;

void hvd_string_create(HvdString *string, bool is_cxx11, const char *text);
void hvd_string_destroy(HvdString *string);

/* The mangled name of a polymorphic object's class. */
const char *hvd_class_name(const void *object);

/* Calls the function, and returns false if it threw. The exception is then discarded. This works only if some
 * frame further up would have caught the exception; otherwise the runtime terminates without unwinding. */
bool hvd_try(void (*function)(void *context), void *context);

/* Throws a std::runtime_error, or the subclass with the given typeinfo symbol if the program has it. */
_Noreturn void hvd_throw(const char *subclass, const char *message);
