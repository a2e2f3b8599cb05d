/* Filters over a footprint of any shape, on a contiguous block that holds the border too.

   IN, OUT and WORK are types. OPERATION is one of those below. For a rank, NETWORK is a list of
   minima and maxima on WIRES variables, of which the first COUNT begin as the window's values. It
   leaves the result in number RESULT. */

#define WEIGHTED 0
#define MINIMUM 1
#define MAXIMUM 2
#define RANK 3

#define LOWER(to, a, b) wires[to] = wires[a] < wires[b] ? wires[a] : wires[b];
#define HIGHER(to, a, b) wires[to] = wires[a] > wires[b] ? wires[a] : wires[b];

/* A row of `axes` is an axis's length in the result, and its stride in the block. The window's
   voxels lie at `offsets` from its corner. */
KERNEL over_footprint(
    GLOBAL const IN *block, GLOBAL OUT *out, GLOBAL const int *axes, GLOBAL const int *offsets,
    GLOBAL const WORK *weights, GLOBAL int *has_nan, int rank, int size, int count
) {
    if (GLOBAL_ID >= size) return;
    for (int axis = rank - 1, rest = GLOBAL_ID; axis >= 0; axis--) {
        block += rest % axes[2 * axis] * axes[2 * axis + 1];
        rest /= axes[2 * axis];
    }
#if OPERATION == WEIGHTED
    WORK total = 0;
    for (int k = 0; k < count; k++) total += (WORK)block[offsets[k]] * weights[k];
#elif OPERATION == RANK
    WORK wires[WIRES];
    int is_ordered = 1;
#pragma unroll
    for (int k = 0; k < COUNT; k++) {
        wires[k] = block[offsets[k]];
        is_ordered &= wires[k] == wires[k];
    }
    if (!is_ordered) RAISE_FLAG(has_nan);
    NETWORK
    const WORK total = wires[RESULT];
#else
    WORK total = block[offsets[0]];
    for (int k = 1; k < count; k++) {
        const WORK value = block[offsets[k]];
        if ((OPERATION == MINIMUM ? value < total : value > total) || value != value) total = value;
    }
#endif
    out[GLOBAL_ID] = stored(total);
}
