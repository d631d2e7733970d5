/* Every rank's side of autotuning: a pipeline applies the parameters that its last header has named. */
#include "shim/engine/internal.h"

/* Both pipelines can use the same channels: a rank receives all of one collective before the next. */
static HvdStatus swap_pipelines(HvdGroup *group, HvdTunedParams *params, HvdPipeline *pipeline)
{
    if (!params->spare.memory && (!hvd_group_lay_out(group, &params->flat_topology, HVD_TOPOLOGY_FLAT) ||
                                  hvd_pipeline_init(&params->spare, &params->flat_topology, NULL,
                                                    group->transport, params->first_channel) != HVD_OK))
        return HVD_FAILED;
    HvdPipeline other = params->spare;
    params->spare = *pipeline;
    *pipeline = other;
    return HVD_OK;
}

HvdStatus hvd_tuned_params_apply(HvdGroup *group, HvdTunedParams *params, HvdPipeline *pipeline)
{
    params->params_id = pipeline->header.params_id;
    params->setting = hvd_params_decode(group->engine->config, params->params_id);
    const int64_t *values = params->setting.values;
    bool has_nodes = hvd_topology_networked(&params->topology) && params->topology.node_count < group->size;
    bool is_flat = has_nodes && !values[HVD_BY_HIERARCHY];
    if (is_flat != (pipeline->topology == &params->flat_topology) &&
        swap_pipelines(group, params, pipeline) != HVD_OK)
        return HVD_FAILED;
    hvd_topology_choose_algorithm(is_flat ? &params->flat_topology : &params->topology,
                                  values[HVD_BY_ALGORITHM]);
    return HVD_OK;
}
