/* Blends one contiguous tile of type IN into a box of a mosaic, as `cpu/blending.py` does. */

#define LINEAR 0
#define MEAN 1
#define HIGHEST 2
#define FIRST 3
#define HEAVIEST 4

/* A row of `axes` is the box's length, its stride in `result` and `totals`, and where its
   `positions` begin. A row of `faces` is a factor for each position, an offset and a margin. */
KERNEL blend_tile(
    GLOBAL const IN *tile, GLOBAL double *result, GLOBAL double *totals, GLOBAL const int *axes,
    GLOBAL const double *positions, GLOBAL const double *faces, int size, int start,
    int face_count, int blend
) {
    if (GLOBAL_ID >= size) return;
    double place[RANK], weight = BITS_TO_DOUBLE((u64)2047 << 52);
    for (int axis = RANK - 1, rest = GLOBAL_ID; axis >= 0; axis--) {
        const int index = rest % axes[3 * axis];
        rest /= axes[3 * axis];
        start += index * axes[3 * axis + 1];
        place[axis] = positions[axes[3 * axis + 2] + index];
    }
    for (int number = 0; number < face_count; number++, faces += RANK + 2) {
        double distance = faces[RANK];
        for (int axis = 0; axis < RANK; axis++) distance += faces[axis] * place[axis];
        weight = !(distance >= faces[RANK + 1]) ? 0 : distance + 1 < weight ? distance + 1 : weight;
    }
    const double old = result[start], value = tile[GLOBAL_ID], before = totals[start];
    if (blend <= MEAN) {
        if (blend == MEAN && weight != 0) weight = 1;
        const double total = before + weight;
        const double mean = old * (before / total) + value * (weight / total);
        result[start] = weight == 0 || old == value ? old : before == 0 ? value : mean;
        totals[start] = total;
        return;
    }
    const int is_higher = blend == HIGHEST && (value > old || value != value);
    if (weight > 0 && (before == 0 || is_higher || (blend == HEAVIEST && weight > before))) {
        result[start] = value;
        totals[start] = weight;
    }
}
