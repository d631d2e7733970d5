/* What one thread of the pack and unpack kernels does. It is both C and CUDA, and rounds with integers, so
 * the tests run the same arithmetic on a CPU. */
#include "shim/kernel/pack.h"

#include <stdbool.h>
#include <string.h>

#ifdef __CUDACC__
#define PART static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#else
#define PART static inline
#define UNROLL
#endif

enum { WORDS = HVD_UNIT_BYTES / 4, F16_REBIAS = (127 - 15) << 23 };

typedef struct __attribute__((aligned(HVD_UNIT_BYTES), may_alias)) {
    uint32_t words[WORDS];
} Unit;

PART float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

PART uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* To nearest even. */
PART uint32_t narrow(float value, bool to_bf16)
{
    uint32_t bits = bits_of(value), size = bits & 0x7fffffff, sign = bits >> 16 & 0x8000;
    if (size > 0x7f800000)
        return sign | (to_bf16 ? 0x7fc0 : 0x7e00);
    if (to_bf16)
        return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    if (size >= 0x47800000)
        return sign | 0x7c00;
    /* Next to 0.5, fp32 has the spacing of fp16's denormals, so the addition does the rounding. */
    if (size < 0x38800000)
        return sign | (bits_of(float_of(size) + 0.5F) & 0x7ff);
    return sign | (size - F16_REBIAS + 0xfff + (size >> 13 & 1)) >> 13;
}

PART float widen(uint32_t half, bool from_bf16)
{
    if (from_bf16)
        return float_of(half << 16);
    uint32_t size = half & 0x7fff, bits = (size << 13) + (size >= 0x7c00 ? 2 * F16_REBIAS : F16_REBIAS);
    return float_of((size < 0x400 ? bits_of((float)size / 16777216.0F) : bits) | (half & 0x8000) << 16);
}

PART uint32_t narrow_pair(float low, float high, bool to_bf16)
{
    return narrow(low, to_bf16) | narrow(high, to_bf16) << 16;
}

PART bool narrows(uint32_t form)
{
    return form >= HVD_FORM_AS_F16;
}

PART bool widens(uint32_t form)
{
    return form == HVD_FORM_FROM_F16 || form == HVD_FORM_FROM_BF16;
}

/* The bytes of a tensor that make one unit of the buffer. */
PART uint32_t stride_of(uint32_t form)
{
    return narrows(form) ? 2 * HVD_UNIT_BYTES : widens(form) ? HVD_UNIT_BYTES / 2 : HVD_UNIT_BYTES;
}

PART Unit scale(Unit unit, uint32_t form, double factor)
{
    bool bf16 = form == HVD_FORM_SCALE_BF16;
    if (form == HVD_FORM_SCALE_F64) {
        double values[2];
        memcpy(values, unit.words, sizeof values);
        values[0] *= factor;
        values[1] *= factor;
        memcpy(unit.words, values, sizeof values);
    } else if (form != HVD_FORM_COPY) {
        UNROLL
        for (int i = 0; i < WORDS; i++) {
            uint32_t word = unit.words[i];
            unit.words[i] = form == HVD_FORM_SCALE_F32
                                ? bits_of(float_of(word) * (float)factor)
                                : narrow_pair(widen(word & 0xffff, bf16) * (float)factor,
                                              widen(word >> 16, bf16) * (float)factor, bf16);
        }
    }
    return unit;
}

/* Loads a unit of a tensor that has `left` bytes left. Fixed loop bounds keep the unit in registers. */
PART Unit load(const char *from, int left)
{
    Unit unit = {{0}};
    if (left >= HVD_UNIT_BYTES && (uintptr_t)from % HVD_UNIT_BYTES == 0)
        return *(const Unit *)from;
    if (((uintptr_t)from | (uintptr_t)left) % 4 == 0) {
        UNROLL
        for (int i = 0; i < WORDS; i++)
            if (4 * i < left)
                unit.words[i] = ((const uint32_t *)from)[i];
        return unit;
    }
    UNROLL
    for (int i = 0; i < HVD_UNIT_BYTES; i++)
        if (i < left)
            unit.words[i / 4] |= (uint32_t)(uint8_t)from[i] << i % 4 * 8;
    return unit;
}

PART void store(char *to, int left, Unit unit)
{
    if (left >= HVD_UNIT_BYTES && (uintptr_t)to % HVD_UNIT_BYTES == 0) {
        *(Unit *)to = unit;
    } else if (((uintptr_t)to | (uintptr_t)left) % 4 == 0) {
        UNROLL
        for (int i = 0; i < WORDS; i++)
            if (4 * i < left)
                ((uint32_t *)to)[i] = unit.words[i];
    } else {
        UNROLL
        for (int i = 0; i < HVD_UNIT_BYTES; i++)
            if (i < left)
                to[i] = (char)(unit.words[i / 4] >> i % 4 * 8);
    }
}

PART int up_to_half_a_unit(int left)
{
    return left < HVD_UNIT_BYTES / 2 ? left : HVD_UNIT_BYTES / 2;
}

/* Turns the first or second four 16-bit values of a unit into a unit of f32. */
PART Unit widen_part(Unit unit, int part, bool from_bf16, float factor)
{
    Unit wide;
    UNROLL
    for (int i = 0; i < WORDS; i++)
        wide.words[i] =
            bits_of(widen(unit.words[2 * part + i / 2] >> i % 2 * 16 & 0xffff, from_bf16) * factor);
    return wide;
}

PART Unit take(const HvdLaunch *launch, const char *from, int left)
{
    if (widens(launch->form))
        return widen_part(load(from, up_to_half_a_unit(left)), 0, launch->form == HVD_FORM_FROM_BF16,
                          (float)launch->factor);
    Unit first = load(from, left), unit;
    if (!narrows(launch->form))
        return scale(first, launch->form, launch->factor);
    Unit second = load(from + HVD_UNIT_BYTES, left - HVD_UNIT_BYTES);
    float factor = (float)launch->factor;
    UNROLL
    for (int i = 0; i < WORDS; i++) {
        Unit source = i < 2 ? first : second;
        int at = i % 2 * 2;
        unit.words[i] =
            narrow_pair(float_of(source.words[at]) * factor, float_of(source.words[at + 1]) * factor,
                        launch->form == HVD_FORM_AS_BF16);
    }
    return unit;
}

PART void give(const HvdLaunch *launch, char *to, int left, Unit unit)
{
    float factor = (float)launch->factor;
    if (widens(launch->form)) {
        Unit halves = {{0}};
        UNROLL
        for (int i = 0; i < WORDS; i += 2)
            halves.words[i / 2] =
                narrow_pair(float_of(unit.words[i]) * factor, float_of(unit.words[i + 1]) * factor,
                            launch->form == HVD_FORM_FROM_BF16);
        store(to, up_to_half_a_unit(left), halves);
        return;
    }
    if (!narrows(launch->form)) {
        store(to, left, scale(unit, launch->form, launch->factor));
        return;
    }
    UNROLL
    for (int part = 0; part < 2; part++) {
        int at = part * HVD_UNIT_BYTES;
        store(to + at, left - at, widen_part(unit, part, launch->form == HVD_FORM_AS_BF16, factor));
    }
}

/* Finds the segment that holds `unit`, by a binary search from segment `low` on. It is most often `low`, so
 * the first probe is the next one. NVRTC 11.8 crashes if the caller's unrolled loop makes that test instead.
 */
PART uint32_t find(const HvdLaunch *launch, uint32_t low, uint32_t unit)
{
    for (uint32_t high = launch->count, middle = low + 1; high - low > 1; middle = (low + high) / 2) {
        if (launch->segments[middle].first_unit <= unit)
            low = middle;
        else
            high = middle;
    }
    return low;
}

/* Neighbouring threads take neighbouring units. Each finds all its units, then loads them, then stores them,
 * so that its loads are under way together. */
PART void run_thread(const HvdLaunch *launch, bool packs, uint32_t block, uint32_t thread)
{
    uint32_t start = block * HVD_BLOCK_UNITS, segment = find(launch, 0, start);
    uint32_t stride = stride_of(launch->form);
    Unit *buffer = (Unit *)launch->buffer + start + thread, units[HVD_THREAD_UNITS];
    char *places[HVD_THREAD_UNITS];
    int lefts[HVD_THREAD_UNITS];
    UNROLL
    for (uint32_t i = 0; i < HVD_THREAD_UNITS; i++) {
        uint32_t unit = start + thread + i * HVD_BLOCK_THREADS;
        segment = find(launch, segment, unit);
        uint32_t offset = (unit - launch->segments[segment].first_unit) * stride;
        lefts[i] = unit < launch->units ? (int)(launch->segments[segment].bytes - offset) : 0;
        places[i] = launch->segments[segment].tensor + offset;
    }
    /* A plain copy gets its own loop, in which no instruction waits for a loaded value. */
    bool plain = launch->form == HVD_FORM_COPY;
    if (packs && plain) {
        UNROLL
        for (size_t i = 0; i < HVD_THREAD_UNITS; i++)
            units[i] = load(places[i], lefts[i]);
    } else {
        UNROLL
        for (size_t i = 0; i < HVD_THREAD_UNITS; i++)
            if (lefts[i])
                units[i] = packs ? take(launch, places[i], lefts[i]) : buffer[i * HVD_BLOCK_THREADS];
    }
    UNROLL
    for (size_t i = 0; i < HVD_THREAD_UNITS; i++) {
        if (lefts[i] && packs)
            buffer[i * HVD_BLOCK_THREADS] = units[i];
        else if (lefts[i])
            give(launch, places[i], lefts[i], units[i]);
    }
}
