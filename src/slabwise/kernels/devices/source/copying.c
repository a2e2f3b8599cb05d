/* Copies between two strided arrays of one shape, and converts from WORK to OUT.

   A row of `axes` is an axis's length, and its strides in the source and in the target. */

KERNEL copy(
    GLOBAL const WORK *source, GLOBAL OUT *target, GLOBAL const int *axes, int rank, int size,
    int from, int to
) {
    if (GLOBAL_ID >= size) return;
    for (int axis = rank - 1, rest = GLOBAL_ID; axis >= 0; axis--) {
        const int index = rest % axes[3 * axis];
        rest /= axes[3 * axis];
        from += index * axes[3 * axis + 1];
        to += index * axes[3 * axis + 2];
    }
    target[to] = stored(source[from]);
}
