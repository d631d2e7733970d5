/* Rank 0's side of autotuning: finds where steps end, times samples, and walks the grid of parameters. */
#include "shim/base/clock.h"
#include "shim/base/log.h"
#include "shim/engine/internal.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* A sample alternates between the tried parameters and the best so far, and scores the median ratio. So
 * neither a drift in the machine's speed nor a pause for validation spoils it. The fusion cache needs a few
 * steps to settle after each switch. */
enum {
    PAIRS = 5,
    SETTLING_STEPS = 3,
    FIRST_GAP_LIMIT = 16,
    LAST_GAP_LIMIT = 8192,
    AXIS_BITS = 3,
    PARAMS_GIVEN = 1 << HVD_AXES * AXIS_BITS
};
#define SHORTEST_BLOCK (20 * HVD_MILLISECOND)

const int hvd_tuned_keys[HVD_AXES] = {HVD_KEY_fusion_threshold, HVD_KEY_fusion_cycle_time,
                                      HVD_KEY_engine_algorithm, HVD_KEY_engine_hierarchical,
                                      HVD_KEY_fusion_cache_capacity};

static const struct {
    int size;
    int64_t values[(1 << AXIS_BITS) - 1];
} grid[HVD_AXES] = {
    {7, {1 << 16, 1 << 18, 1 << 20, 1 << 22, 1 << 24, 1 << 26, 1 << 28}},
    {6,
     {0, 100 * HVD_MICROSECOND, 300 * HVD_MICROSECOND, HVD_MILLISECOND, 3 * HVD_MILLISECOND,
      10 * HVD_MILLISECOND}},
    {3, {HVD_ALGORITHM_AUTO, HVD_ALGORITHM_RING, HVD_ALGORITHM_BUTTERFLY}},
    {2, {0, 1}},
    {2, {0, 1024}},
};

struct HvdTuner {
    pthread_mutex_t lock;
    void (*tell)(const HvdSample *);
    _Atomic bool is_done;
    unsigned axes; /* a bit for each axis that would affect the calls so far */

    bool is_told_steps;
    size_t anchor, gap_limit, since_anchor;
    const void *anchor_buffer;

    int64_t block_start;
    uint64_t block_bytes;
    int block_steps, blocks, samples;
    double rates[PAIRS], ratios[PAIRS];
    uint16_t tried, best; /* ids of parameters */

    HvdSearch search;
    HvdPoint point, usual; /* the point that is being tried, and the defaults */
    uint16_t params_ids[HVD_MOST_SAMPLES];
};

/* Decodes an id of parameters. For each axis it holds 0 for the configured value, or 1 + a grid index. */
HvdSetting hvd_params_decode(const HvdConfig *config, uint16_t params_id)
{
    HvdSetting setting;
    for (int axis = 0; axis < HVD_AXES; axis++) {
        int place = params_id >> axis * AXIS_BITS & ((1 << AXIS_BITS) - 1);
        memcpy(&setting.values[axis],
               place ? (const void *)&grid[axis].values[place - 1]
                     : (const char *)config + hvd_keys[hvd_tuned_keys[axis]].offset,
               sizeof(int64_t));
    }
    return setting;
}

static uint16_t params_id_for(const HvdTuner *tuner, HvdPoint point)
{
    unsigned params_id = PARAMS_GIVEN;
    for (int axis = 0; axis < HVD_AXES; axis++)
        params_id |= tuner->search.sizes[axis] > 1 ? (point.at[axis] + 1U) << axis * AXIS_BITS : 0;
    return (uint16_t)params_id;
}

void hvd_engine_tune(HvdEngine *engine, void (*tell)(const HvdSample *))
{
    HvdTuner *tuner = engine->tuner = hvd_allocate(1, sizeof *tuner);
    if (tuner)
        *tuner = (HvdTuner){.lock = PTHREAD_MUTEX_INITIALIZER,
                            .tell = tell,
                            .gap_limit = FIRST_GAP_LIMIT,
                            .search.best_score = 1};
}

static HvdPoint point_near(const HvdSearch *search, const HvdConfig *config)
{
    HvdSetting setting = hvd_params_decode(config, 0);
    HvdPoint point = {0};
    for (int axis = 0; axis < HVD_AXES; axis++)
        while (point.at[axis] + 1 < search->sizes[axis] &&
               grid[axis].values[point.at[axis]] < setting.values[axis])
            point.at[axis]++;
    return point;
}

/* Sets up the search. The nearest point of the grid represents the configured parameters. */
static void lay_out(HvdTuner *tuner, const HvdConfig *config)
{
    static HvdConfig defaults;
    tuner->search.noise = (double)config->autotune_gaussian_process_noise / HVD_FACTOR_ONE;
    for (int axis = 0; axis < HVD_AXES; axis++) {
        if (config->given[hvd_tuned_keys[axis]])
            tuner->axes &= ~(1U << axis);
        tuner->search.sizes[axis] = tuner->axes & 1U << axis ? grid[axis].size : 1;
        tuner->search.is_ordered[axis] = axis <= HVD_BY_CYCLE_TIME;
    }
    hvd_config_defaults(&defaults);
    tuner->usual = point_near(&tuner->search, &defaults);
    tuner->point = point_near(&tuner->search, config);
}

static int by_size(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double values[PAIRS])
{
    qsort(values, PAIRS, sizeof *values, by_size);
    return values[PAIRS / 2];
}

static void learn(HvdTuner *tuner, const HvdConfig *config, HvdSample *sample)
{
    HvdSearch *search = &tuner->search;
    if (!search->count)
        lay_out(tuner, config);
    tuner->params_ids[search->count] = tuner->tried | PARAMS_GIVEN;
    hvd_search_add(search, tuner->point, sample->score);
    tuner->best = tuner->params_ids[search->best];
    int left = (int)config->autotune_bayes_opt_max_samples - search->count;
    sample->kind = !tuner->axes ? HVD_SAMPLE_NEEDLESS : left ? HVD_SAMPLE_SEARCH : HVD_SAMPLE_LAST;
    sample->best = hvd_params_decode(config, tuner->best);
    sample->best_score = tuner->search.best_score;
    sample->axes = tuner->axes;
    tuner->is_done = sample->kind != HVD_SAMPLE_SEARCH;
    if (!tuner->is_done)
        tuner->point = hvd_search_next(search, tuner->usual, left);
    bool is_start = !memcmp(&tuner->point, search->points, sizeof tuner->point);
    tuner->tried = tuner->is_done ? tuner->best
                   : is_start     ? PARAMS_GIVEN
                                  : params_id_for(tuner, tuner->point);
}

static void end_sample(HvdTuner *tuner, const HvdConfig *config)
{
    HvdSample sample = {HVD_SAMPLE_WARMUP, ++tuner->samples, hvd_params_decode(config, tuner->tried),
                        .rate = median(tuner->rates),
                        .score = tuner->search.best_score * median(tuner->ratios)};
    if (sample.number > config->autotune_warmup_samples)
        learn(tuner, config, &sample);
    tuner->blocks = 0;
    tuner->tell(&sample);
}

static void end_step(HvdEngine *engine)
{
    HvdTuner *tuner = engine->tuner;
    bool is_paired = tuner->tried != tuner->best;
    int64_t now = hvd_now(), spent = now - tuner->block_start;
    int steps = ++tuner->block_steps - (is_paired || !tuner->blocks ? SETTLING_STEPS : 0),
        pair = tuner->blocks / 2;
    if (steps > 0 &&
        (steps < howmany(engine->config->autotune_steps_per_sample, PAIRS) || spent < SHORTEST_BLOCK))
        return;
    if (steps > 0) {
        double rate = (double)(tuner->block_bytes + 1) / hvd_seconds(spent);
        if (tuner->blocks % 2 == 0)
            tuner->rates[pair] = rate;
        tuner->ratios[pair] = tuner->rates[pair] / rate;
        tuner->block_steps = 0;
        if ((tuner->blocks += is_paired ? 1 : 2) == 2 * PAIRS)
            end_sample(tuner, engine->config);
        engine->params_id = tuner->blocks % 2 ? tuner->best : tuner->tried;
    }
    tuner->block_start = now;
    tuner->block_bytes = 0;
}

void hvd_engine_step(HvdEngine *engine)
{
    HvdTuner *tuner = engine->tuner;
    if (!tuner || tuner->is_done)
        return;
    pthread_mutex_lock(&tuner->lock);
    tuner->is_told_steps = true;
    end_step(engine);
    pthread_mutex_unlock(&tuner->lock);
}

/* A step ends whenever the anchor, a call on a certain buffer, recurs. An anchor that does not recur was
 * outside the training loop, and is replaced. Matching by size alone could split a step, so that is done only
 * if the buffers keep changing. */
static void look_for_step(HvdEngine *engine, const HvdTensor *tensor)
{
    HvdTuner *tuner = engine->tuner;
    size_t bytes = hvd_tensor_bytes(tensor);
    if (bytes == tuner->anchor &&
        (tensor->output == tuner->anchor_buffer || tuner->gap_limit > LAST_GAP_LIMIT)) {
        tuner->since_anchor = 0;
        end_step(engine);
    } else if (!tuner->anchor || ++tuner->since_anchor > tuner->gap_limit) {
        tuner->anchor = bytes;
        tuner->anchor_buffer = tensor->output;
        tuner->gap_limit *= 2;
        tuner->since_anchor = 0;
        tuner->blocks = tuner->block_steps = 0;
        engine->params_id = tuner->tried;
    }
}

void hvd_tuner_note(HvdGroup *group, const HvdTensor *tensor, bool is_posted)
{
    HvdTuner *tuner = group->engine->tuner;
    if (tuner->is_done || group->rank || group->size == 1)
        return;
    pthread_mutex_lock(&tuner->lock);
    const HvdTopology *topology = &group->topology;
    bool is_networked = hvd_topology_networked(topology),
         has_nodes = is_networked && topology->node_count < group->size;
    if (!tuner->search.count)
        tuner->axes |=
            (is_posted ? 1U << HVD_BY_THRESHOLD | 1U << HVD_BY_CYCLE_TIME | 1U << HVD_BY_CACHE : 0) |
            (unsigned)is_networked << HVD_BY_ALGORITHM | (unsigned)has_nodes << HVD_BY_HIERARCHY;
    if (!tuner->is_told_steps && !tuner->is_done)
        look_for_step(group->engine, tensor);
    tuner->block_bytes += hvd_tensor_bytes(tensor);
    pthread_mutex_unlock(&tuner->lock);
}
