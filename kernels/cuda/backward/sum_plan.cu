#include "kernels/cuda/backward/sum_plan.cuh"

namespace eb {
namespace {

bool has_plain_sources(const eb_lookup &lookup, const eb_batch &batch, const eb_matrix &gradient, bool aligned) {
    uint64_t elements = (uint64_t)(lookup.pooled ? batch.size : batch.index_count) * gradient.stride;
    return gradient.dtype != EB_F64 && elements / (aligned ? 4 : 1) <= UINT32_MAX;
}

/* A third of L2 is about what a feature's gradient can count on. The rows pass through too, and a large card's L2 is
 * two caches, each of which keeps its own copy of what all the multiprocessors read. */
bool outgrows_l2(const eb_lookup &lookup, const eb_batch &batch, const eb_matrix &gradient) {
    size_t feature_bytes = (size_t)batch.size * lookup.max_dim * eb_dtype_size(gradient.dtype);
    return feature_bytes > (size_t)lookup.model->device.l2_bytes / 3;
}

void add_segment(SumPlan &plan, const eb_lookup &lookup, const eb_segment &segment, void *stream) {
    const eb_table &table = lookup.model->host_tables[segment.table];
    bool takes_max = lookup.has_max && has_max_member(segment, lookup.host_features, lookup.host_members);
    ClassPlan &own = plan.classes[class_of(table, takes_max)];
    uint32_t lanes = tile_lanes(table);
    own.features += segment.member_count;
    own.max_lanes = std::max(own.max_lanes, lanes);
    own.plain_quads &= has_plain_quads(table) && !may_move(*lookup.model, table, stream);
    for (uint32_t i = 0; i < segment.member_count; i++) {
        const eb_feature &feature = lookup.host_features[lookup.host_members[segment.first_member + i]];
        own.aligned &= is_aligned(plan.sum.incoming.gradient, feature.column, table.dim, 4);
    }
    own.has_narrow |= lanes <= WARP;
}

/* If a class that could read plain quads finds them out of line, and the lookup has room for an aligned copy. */
void consider_copy(SumPlan &plan, const eb_lookup &lookup, const eb_batch &batch) {
    auto needs_copy = [](const ClassPlan &own) { return own.table_class >= FULL && own.features && !own.aligned; };
    if (std::none_of(plan.classes, plan.classes + TABLE_CLASSES, needs_copy))
        return;
    AlignedColumns columns = AlignedColumns::of(lookup);
    eb_matrix copy = {plan.sum.space.aligned_gradient, columns.width, plan.for_plain.gradient.dtype};
    if (columns.width == 0 || batch.size == 0 || !has_plain_sources(lookup, batch, copy, true))
        return;
    plan.for_plain.gradient = copy;
    plan.for_plain.columns = columns;
    for (ClassPlan &own : plan.classes)
        own.aligned |= own.table_class >= FULL;
}

} // namespace

SumPlan::SumPlan(const eb_lookup &lookup, const Workspace &space, const eb_batch &batch, const eb_matrix &gradient,
                 void *stream)
    : sum{Job(lookup, batch), Incoming(lookup, space.forward, gradient), space.group, space.sum},
      for_plain(sum.incoming) {
    for (int kind = 0; kind < TABLE_CLASSES; kind++)
        classes[kind] = {(TableClass)kind, 0, 1, false, false, true, true};
    for (uint32_t i = 0; i < lookup.segment_count; i++)
        add_segment(*this, lookup, lookup.host_segments[i], stream);
    consider_copy(*this, lookup, batch);
    sum.is_ordered = lookup.pooled && outgrows_l2(lookup, batch, gradient);
    for (ClassPlan &own : classes)
        own.plain_gradient =
            own.table_class >= FULL && has_plain_sources(lookup, batch, for_plain.gradient, own.aligned);
    std::sort(classes, classes + TABLE_CLASSES, [](const ClassPlan &a, const ClassPlan &b) {
        return a.features != b.features ? a.features < b.features : a.table_class < b.table_class;
    });
}

} // namespace eb
