/* The CUDA kernels and the code that plans their launches, with the CPU as the device. */
#include "shim/kernel/gpu.h"
#include "shim/kernel/pack.inc"
#include "tests/support/random.h"
#include "tests/unit/halves.h"
#include "tests/unit/unit.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { UNTOUCHED = 0xa5, GUARD = 32, HALVES = 1 << 16 };

typedef struct {
    HvdType type, packed_type;
    double factor;
} Form;

static const Form forms[] = {{HVD_U8, HVD_U8, 1},      {HVD_F16, HVD_F16, 1},   {HVD_F32, HVD_F32, 1},
                             {HVD_I64, HVD_I64, 1},    {HVD_F16, HVD_F16, 0.3}, {HVD_BF16, HVD_BF16, 0.3},
                             {HVD_F32, HVD_F32, 0.3},  {HVD_F64, HVD_F64, 0.3}, {HVD_F32, HVD_F16, 0.3},
                             {HVD_F32, HVD_BF16, 0.3}, {HVD_F16, HVD_F32, 0.3}, {HVD_BF16, HVD_F32, 0.3}};
#define EACH_FORM(form) for (const Form *form = forms; form < forms + COUNT_OF(forms); form++)

static char packer, unpacker;
static const HvdGpu gpu = {NULL, (CuFunction)&packer, (CuFunction)&unpacker};
static uint64_t seed;
static int launches;
static bool runs_ends_only;

static CuResult launch(CuFunction function, unsigned blocks, unsigned rows, unsigned layers, unsigned threads,
                       unsigned height, unsigned depth, unsigned shared_bytes, CuStream stream,
                       void **arguments, void **extra)
{
    assert_true(blocks && rows * layers * height * depth == 1 && !shared_bytes && !stream && !extra);
    for (unsigned block = 0; block < blocks;
         block = runs_ends_only && block + 2 < blocks ? blocks - 1 : block + 1)
        for (unsigned thread = 0; thread < threads; thread++)
            run_thread(arguments[0], function == gpu.pack, block, thread);
    launches++;
    return CUDA_OK;
}

static double value_at(const char *place, HvdType type)
{
    union {
        uint16_t half;
        float single;
        double wide;
    } value = {0};
    memcpy(&value, place, hvd_type_size(type));
    return type == HVD_F64 ? value.wide : type == HVD_F32 ? value.single : half_value(type, value.half);
}

static void check_value(const char *from, HvdType from_type, const char *to, HvdType to_type, double factor)
{
    if (from_type == to_type && factor == 1) {
        assert_memory_equal(from, to, hvd_type_size(to_type));
        return;
    }
    double given = value_at(from, from_type), found = value_at(to, to_type);
    double expected = to_type == HVD_F64 ? given * factor : (float)given * (float)factor;
    if (hvd_type_is_half(to_type) && !isnan(expected))
        expected = half_value(to_type, nearest_half(to_type, (float)expected));
    if (isnan(expected) ? !isnan(found) : found != expected || !signbit(found) != !signbit(expected))
        fail_msg("%s %a times %g gave %s %a, not %a", hvd_type_name(from_type), given, factor,
                 hvd_type_name(to_type), found, expected);
}

static void check_filled(const char *from, const char *to, int byte)
{
    for (; from < to; from++)
        assert_int_equal((unsigned char)*from, byte);
}

static char *untouched(size_t bytes)
{
    return memset(malloc(bytes), UNTOUCHED, bytes);
}

/* Packs the inputs and unpacks them into outputs `offset` bytes past a boundary of 16. */
static void round_trip(const Form *form, HvdPiece *pieces, size_t length, size_t offset)
{
    size_t size = hvd_type_size(form->type), packed_size = hvd_type_size(form->packed_type), room = 0;
    for (size_t i = 0; i < length; i++) {
        room += hvd_gpu_room(pieces[i].count, form->packed_type);
        pieces[i].output = untouched(GUARD + offset + pieces[i].count * size + GUARD) + GUARD + offset;
    }
    HvdPacking packing = {pieces, length, form->type, form->packed_type, untouched(room + GUARD)};
    launches = 0;
    assert_true(hvd_gpu_pack(&gpu, &packing, form->factor, NULL));
    assert_true(hvd_gpu_unpack(&gpu, &packing, form->factor, NULL));
    char *packed = packing.buffer;
    for (HvdPiece *piece = pieces; piece < pieces + length; piece++) {
        const char *input = piece->input;
        char *output = piece->output, *next = packed + (piece->count * packed_size + 15) / 16 * 16;
        check_filled(output - GUARD - offset, output, UNTOUCHED);
        for (size_t i = 0; i < piece->count; i++, input += size, packed += packed_size, output += size) {
            check_value(input, form->type, packed, form->packed_type, form->factor);
            check_value(packed, form->packed_type, output, form->type, form->factor);
        }
        check_filled(output, output + GUARD, UNTOUCHED);
        check_filled(packed, next, 0);
        packed = next;
        free((char *)piece->output - GUARD - offset);
    }
    check_filled(packed, packed + GUARD, UNTOUCHED);
    free(packing.buffer);
}

/* Each input ends where its allocation does, so AddressSanitizer sees a read beyond it. */
static void try_counts(const Form *form, const size_t *counts, size_t length, size_t offset)
{
    HvdPiece *pieces = calloc(length, sizeof *pieces);
    for (size_t i = 0; i < length; i++) {
        size_t bytes = offset + counts[i] * hvd_type_size(form->type);
        char *memory = malloc(bytes ? bytes : 1);
        for (size_t at = 0; at < bytes; at++)
            memory[at] = (char)random_next(&seed);
        pieces[i] = (HvdPiece){memory + offset, NULL, counts[i]};
    }
    round_trip(form, pieces, length, offset * 7 % HVD_UNIT_BYTES);
    for (size_t i = 0; i < length; i++)
        free((char *)pieces[i].input - offset);
    free(pieces);
}

static void every_alignment_and_tail(void **state)
{
    (void)state;
    size_t counts[35];
    for (size_t i = 0; i < 35; i++)
        counts[i] = i * 11 % 35;
    EACH_FORM (form)
        for (size_t offset = 0; offset < HVD_UNIT_BYTES; offset++)
            try_counts(form, counts, 35, offset);
}

static void tensors_that_end_beside_a_block(void **state)
{
    (void)state;
    EACH_FORM (form)
        for (size_t extra = 0; extra < 3; extra++) {
            size_t unit = HVD_UNIT_BYTES / hvd_type_size(form->packed_type), block = unit * HVD_BLOCK_UNITS;
            try_counts(form, (size_t[]){block - 1 + extra}, 1, 0);
            try_counts(form,
                       (size_t[]){block - extra * unit, 1, 2 * block + 1, 0, unit * HVD_BLOCK_THREADS, 1}, 6,
                       4 * extra);
        }
}

static void more_tensors_than_a_launch_takes(void **state)
{
    (void)state;
    size_t counts[2 * HVD_LAUNCH_SEGMENTS + 1], most = COUNT_OF(counts);
    for (size_t i = 0; i < most; i++)
        counts[i] = 1 + (size_t)random_below(&seed, i % 50 ? 40 : 3000);
    EACH_FORM (form) {
        try_counts(form, counts, HVD_LAUNCH_SEGMENTS, 0);
        assert_int_equal(launches, 2 * 1);
        try_counts(form, counts, most, 8);
        assert_int_equal(launches, 2 * 3);
    }
}

/* Each 16-bit value, the tie above it, and the floats on both sides of those. */
static void rounding_at_every_boundary(void **state)
{
    (void)state;
    static float values[HALVES][6];
    static uint16_t halves[HALVES];
    for (HvdType type = HVD_F16; type <= HVD_BF16; type++) {
        for (unsigned bits = 0; bits < HALVES; bits++) {
            double value = half_value(type, bits), next = half_value(type, (bits + 1) % HALVES);
            double step = isinf(next) ? value - half_value(type, bits - 1) : next - value;
            for (int i = 0; i < 6; i++) {
                float centre = (float)(i < 3 ? value : value + step / 2);
                values[bits][i] = i % 3 ? nextafterf(centre, i % 3 == 1 ? INFINITY : -INFINITY) : centre;
            }
            halves[bits] = (uint16_t)bits;
        }
        values[0][1] = float_of(0x7f800001); /* a NaN with nothing in the bits that are kept */
        values[0][2] = float_of(0xffffffff); /* and one that rounding would carry out of */
        round_trip(&(Form){HVD_F32, type, 1}, &(HvdPiece){values, NULL, sizeof values / sizeof(float)}, 1, 0);
        round_trip(&(Form){type, type, 1.5}, &(HvdPiece){halves, NULL, HALVES}, 1, 0);
    }
}

/* Its size overflows 32 bits, even in units. Only the pages at the ends of each launch are touched. */
static void a_huge_tensor(void **state)
{
    (void)state;
    size_t bytes = ((size_t)70 << 30) + 5, room = hvd_gpu_room(bytes, HVD_U8);
    char *tensor =
        mmap(NULL, 2 * room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_ptr_not_equal(tensor, MAP_FAILED);
    size_t places[] = {0, ((size_t)32 << 30) - 1, (size_t)32 << 30, (size_t)64 << 30, bytes - 1};
    for (size_t i = 0; i < 5; i++)
        tensor[places[i]] = (char)(i + 1);
    HvdPacking packing = {&(HvdPiece){tensor, tensor, bytes}, 1, HVD_U8, HVD_U8, tensor + room};
    runs_ends_only = true;
    assert_true(hvd_gpu_pack(&gpu, &packing, 1, NULL));
    runs_ends_only = false;
    for (size_t i = 0; i < 5; i++)
        assert_int_equal(packing.buffer[places[i]], i + 1);
    munmap(tensor, 2 * room);
}

int main(void)
{
    hvd_cuda.launch = launch;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_alignment_and_tail), cmocka_unit_test(tensors_that_end_beside_a_block),
        cmocka_unit_test(more_tensors_than_a_launch_takes), cmocka_unit_test(rounding_at_every_boundary),
        cmocka_unit_test(a_huge_tensor)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
