/* Union-find over runs, a work item for each, with 32-bit atomics only.

   A parent is always an earlier run, so the root is its component's first run whatever the timing.
   Only a root is ever linked, by compare-and-swap. A run that is no root never becomes one, and
   may point at any of its ancestors, so shortening a path needs no atomic. */

HELPER int root_of(volatile GLOBAL int *parents, int run) {
    for (int parent = parents[run]; parent != run; parent = parents[run]) {
        const int above = parents[parent];
        if (above != parent) parents[run] = above;
        run = above;
    }
    return run;
}

/* The first place from `low` on whose value is at least `wanted`, or else `high`. */
HELPER int first_from(GLOBAL const int *values, int low, int high, int wanted) {
    while (low < high) {
        const int middle = low + (high - low) / 2;
        if (values[middle] < wanted) low = middle + 1;
        else high = middle;
    }
    return low;
}

KERNEL begin(GLOBAL int *parents, int count) {
    if (GLOBAL_ID < count) parents[GLOBAL_ID] = GLOBAL_ID;
}

/* A row of `steps` leads to an earlier row: a step along each axis of `shape`, and then the least
   and the greatest step along that row to a neighbour. */
KERNEL unite(
    GLOBAL const int *starts, GLOBAL const int *firsts, GLOBAL const int *lasts,
    GLOBAL const u64 *values, GLOBAL const int *shape, GLOBAL const int *steps,
    volatile GLOBAL int *parents, int count, int rows, int rank, int step_count, int by_value
) {
    const int run = GLOBAL_ID;
    if (run >= count) return;
    const int row = first_from(starts, 0, rows, run + 1) - 1;
    for (int number = 0; number < step_count; number++) {
        GLOBAL const int *step = steps + number * (rank + 2);
        int other = row, rest = row, stride = 1, is_inside = 1;
        for (int axis = rank - 1; axis >= 0; axis--) {
            is_inside &= (u32)(rest % shape[axis] + step[axis]) < (u32)shape[axis];
            other += step[axis] * stride;
            stride *= shape[axis];
            rest /= shape[axis];
        }
        if (!is_inside) continue;
        const int stop = starts[other + 1], high = lasts[run] + step[rank + 1];
        int near = first_from(lasts, starts[other], stop, firsts[run] + step[rank]);
        for (; near < stop && firsts[near] <= high; near++) {
            if (by_value && values[near] != values[run]) continue;
            int a = root_of(parents, run), b = root_of(parents, near);
            while (a != b) {
                const int later = a > b ? a : b, earlier = a > b ? b : a;
                const int seen = COMPARE_AND_SWAP(parents + later, later, earlier);
                a = seen == later ? earlier : seen;
                b = earlier;
            }
        }
    }
}

KERNEL finish(volatile GLOBAL int *parents, GLOBAL int *roots, int count) {
    if (GLOBAL_ID < count) roots[GLOBAL_ID] = root_of(parents, GLOBAL_ID);
}

/* The kernels below find the runs of a contiguous block of type IN, a work item for each row. Without
   `is_joined`, each voxel is a run of its own. */
#ifdef IN
KERNEL count_runs(GLOBAL const IN *block, GLOBAL int *counts, int rows, int width, int is_joined) {
    if (GLOBAL_ID >= rows) return;
    block += GLOBAL_ID * width;
    int count = block[0] != 0;
    for (int x = 1; x < width; x++) count += (block[x] != 0) & !(is_joined & (block[x - 1] != 0));
    counts[GLOBAL_ID] = count;
}

KERNEL list_runs(
    GLOBAL const IN *block, GLOBAL const int *starts, GLOBAL int *firsts, GLOBAL int *lasts,
    int rows, int width, int is_joined
) {
    if (GLOBAL_ID >= rows) return;
    block += GLOBAL_ID * width;
    for (int run = starts[GLOBAL_ID], x = 0; run < starts[GLOBAL_ID + 1]; run++, x++) {
        while (block[x] == 0) x++;
        firsts[run] = x;
        while (is_joined && x + 1 < width && block[x + 1] != 0) x++;
        lasts[run] = x;
    }
}
#endif
