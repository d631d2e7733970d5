/* A slow and simple reference for 16-bit floats. */
#pragma once

#include "shim/kernel/types.h"

#include <math.h>
#include <stdint.h>

static inline float half_value(HvdType type, unsigned bits)
{
    int digits = type == HVD_F16 ? 10 : 7, top = (1 << (15 - digits)) - 1;
    int exponent = (int)(bits >> digits) & top, fraction = (int)bits & ((1 << digits) - 1);
    float size = ldexpf((float)(exponent ? fraction + (1 << digits) : fraction),
                        (exponent ? exponent : 1) - top / 2 - digits);
    if (exponent == top)
        size = fraction ? NAN : INFINITY;
    return bits & 0x8000 ? -size : size;
}

/* Rounds by a search among the format's values, so it shares no bit tricks with the kernels. */
static inline uint16_t nearest_half(HvdType type, float value)
{
    unsigned infinity = type == HVD_F16 ? 0x7c00 : 0x7f80, low = 0, high = infinity;
    double size = fabsf(value);
    while (high - low > 1) {
        unsigned middle = (low + high) / 2;
        *(half_value(type, middle) <= size ? &low : &high) = middle;
    }
    double below = half_value(type, low);
    double above = high == infinity ? 2 * below - half_value(type, low - 1) : half_value(type, high);
    bool up = size - below > above - size || (size - below == above - size && low % 2);
    return (uint16_t)((up ? high : low) | (signbit(value) ? 0x8000 : 0));
}
