/* What C needs in order to talk to a library that was built with libstdc++. Nothing is linked: a process that
 * gets here has the C++ runtime loaded already. */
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

/* For calling a function that returns an object of one pointer, such as a unique_ptr. Those come back in
 * memory, as a structure of this size does in C. */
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

/* Throws a std::runtime_error, or the subclass with the given typeinfo symbol if the program has it. */
_Noreturn void hvd_throw(const char *subclass, const char *message);
