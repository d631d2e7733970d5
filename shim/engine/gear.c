/* Every rank's side of autotuning: a lane takes up the setting that its last collective has brought. */
#include "shim/engine/internal.h"

HvdStatus hvd_gear_init(HvdGroup *group, HvdGear *gear, HvdLane *lane, const HvdLayout *layout, char *shared,
                        int first_channel)
{
    gear->layout = *layout;
    if (gear == &group->fusion.gear)
        hvd_layout_stream(&gear->layout);
    gear->first_channel = first_channel;
    gear->setting = hvd_order_setting(group->engine->config, 0);
    return hvd_lane_init(lane, &gear->layout, shared, group->wire, first_channel);
}

void hvd_gear_destroy(HvdGear *gear)
{
    hvd_lane_destroy(&gear->spare);
    hvd_layout_destroy(&gear->flat_layout);
}

/* Both lanes use the same channels: a rank has received all of one collective before it starts the next. */
static HvdStatus swap_lanes(HvdGroup *group, HvdGear *gear, HvdLane *lane)
{
    if (!gear->spare.memory &&
        (!hvd_group_lay_out(group, &gear->flat_layout, HVD_LAYOUT_FLAT) ||
         hvd_lane_init(&gear->spare, &gear->flat_layout, NULL, group->wire, gear->first_channel) != HVD_OK))
        return HVD_FAILED;
    HvdLane other = gear->spare;
    gear->spare = *lane;
    *lane = other;
    return HVD_OK;
}

HvdStatus hvd_gear_shift(HvdGroup *group, HvdGear *gear, HvdLane *lane)
{
    gear->order = lane->header.order;
    gear->setting = hvd_order_setting(group->engine->config, gear->order);
    const int64_t *values = gear->setting.values;
    bool has_teams = hvd_layout_wired(&gear->layout) && gear->layout.team_count < group->size;
    bool is_flat = has_teams && !values[HVD_BY_HIERARCHY];
    if (is_flat != (lane->layout == &gear->flat_layout) && swap_lanes(group, gear, lane) != HVD_OK)
        return HVD_FAILED;
    hvd_layout_choose_algorithm(is_flat ? &gear->flat_layout : &gear->layout, values[HVD_BY_ALGORITHM]);
    return HVD_OK;
}
