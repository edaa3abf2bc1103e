// The small jobs between the products.

#include "platform.h"
#include "../formats.h"
#include "../norm.h"
#include "../rope.h"
#include "../routing.h"
#include "../rows.h"

KERNEL(norm_job, Norm, normalize_rows, 4)
KERNEL(rotate_job, Rotate, rotate_rows, 4)
KERNEL(route_job, Route, route_tokens, 4)
KERNEL(weighted_sum_job, WeightedSum, weighted_sum, 4)
KERNEL(gather_job, Gather, gather_rows, 4)
KERNEL(gate_job, Gate, apply_gate, 4)
KERNEL(group_by_expert, Grouping, group_pairs, 1)
