/* The butterfly, for small tensors: at level k a rank works with the one whose number differs in bit k.
 *
 *   level 0:  0-1  2-3      every element is summed as (0+1)+(2+3), in both forms below,
 *   level 1:  0-2  1-3      so a tensor gets the same bits alone and packed with others
 *
 * Doubling exchanges everything at each level: log n steps, S log n bytes.
 * Halving keeps half at each level and then gathers back: 2 log n steps, under 2S bytes.
 * If n is no power of two, the surplus ranks hand their data to a neighbour first and get the result last,
 * which adds two steps of S bytes. */
#include "shim/collective/net/schedule.h"

static HvdRange kept(int place, int levels, size_t count)
{
    HvdRange range = {0, count};
    for (int level = 0; level < levels; level++) {
        size_t half = range.count / 2;
        range = place >> level & 1 ? (HvdRange){range.first + half, range.count - half}
                                   : (HvdRange){range.first, half};
    }
    return range;
}

static bool butterfly(bool halving, int rank, int size, size_t count, int index, HvdStep *step)
{
    int levels = 31 - __builtin_clz((unsigned)size), surplus = size - (1 << levels);
    int last = 1 + (halving ? 2 * levels : levels);
    bool paired = rank < 2 * surplus, resting = paired && rank % 2;
    *step = (HvdStep){HVD_NOBODY, HVD_NOBODY, {0, count}, {0, count}, HVD_MERGE_REPLACE};

    if (index == 0 || index == last) {
        if (paired)
            *(resting == (index == 0) ? &step->to : &step->from) = rank ^ 1;
        step->merge = index == 0 ? HVD_MERGE_MINE_FIRST : HVD_MERGE_REPLACE;
    } else if (index < last && !resting) {
        bool reducing = index <= levels;
        int level = reducing ? index - 1 : 2 * levels - index;
        int place = paired ? rank / 2 : rank - surplus, other = place ^ 1 << level;
        step->to = step->from = other < surplus ? 2 * other : other + surplus;
        if (reducing)
            step->merge = place < other ? HVD_MERGE_MINE_FIRST : HVD_MERGE_THEIRS_FIRST;
        if (halving) {
            step->send = kept(reducing ? other : place, level + 1, count);
            step->receive = kept(reducing ? place : other, level + 1, count);
        }
    }
    return index <= last;
}

bool hvd_schedule_doubling(int rank, int size, size_t count, int index, HvdStep *step)
{
    return butterfly(false, rank, size, count, index, step);
}

bool hvd_schedule_halving(int rank, int size, size_t count, int index, HvdStep *step)
{
    return butterfly(true, rank, size, count, index, step);
}
