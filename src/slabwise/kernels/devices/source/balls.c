/* Each voxel of a bin tests the balls that reach into that bin, in the table's order.

   The host gives each ball's squared distances along each axis as the bits of float64s. Only their
   sums are left to do, which integers can do exactly where there is no float64. Floats that are
   not negative compare as their bits do.

   OUT is the result's type. HAS_IDS is 1 where the nearest centre is to win. */

HELPER u64 sum(u64 a, u64 b) {
#if HAS_FLOAT64
    return DOUBLE_TO_BITS(BITS_TO_DOUBLE(a) + BITS_TO_DOUBLE(b));
#else
    const u64 one = 1, large = a > b ? a : b, small = a > b ? b : a;
    /* Exponents less 1, so that the leading bit, which subnormals lack, adds the rest. */
    int high = (int)(large >> 52), low = (int)(small >> 52);
    high -= high > 0;
    low -= low > 0;
    if (high - low > 54 || high == 2046) return large;
    /* With three more bits, the last of which tells if anything was shifted out. */
    const u64 part = (small - ((u64)low << 52)) << 3;
    u64 total = ((large - ((u64)high << 52)) << 3) + (part >> (high - low));
    total |= (part & ((one << (high - low)) - 1)) != 0;
    if (total >> 56) {
        total = total >> 1 | (total & 1);
        high++;
    }
    const u64 bits = ((u64)high << 52) + ((total + 3 + (total >> 3 & 1)) >> 3);
    return bits < (u64)2047 << 52 ? bits : (u64)2047 << 52;
#endif
}

KERNEL clear(GLOBAL OUT *out, int size) {
    if (GLOBAL_ID < size) out[GLOBAL_ID] = 0;
}

/* A row of `bins` is its corner, and where its `members` start and stop. A row of `boxes` is, for
   each axis, the start, the length, and where the distances begin. A bin is 4 groups of 4 by 16. */
KERNEL draw(
    GLOBAL const int *bins, GLOBAL const int *members, GLOBAL const int *boxes,
    GLOBAL const u64 *scaled, GLOBAL const u64 *plain, GLOBAL const u64 *limits,
    GLOBAL const OUT *ids, GLOBAL u64 *nearest, GLOBAL OUT *out,
    int depth, int height, int width, int is_flat, int frame
) {
    GLOBAL const int *bin = bins + 5 * (GROUP_ID / 4);
    const int z = bin[0] + (is_flat ? 0 : GROUP_ID % 4);
    const int y = bin[1] + (is_flat ? GROUP_ID % 4 * 4 : 0) + LOCAL_ID / 16;
    const int x = bin[2] + LOCAL_ID % 16;
    if (z >= depth || y >= height || x >= width) return;
    const int voxel = (z * height + y) * width + x;
    out += frame * depth * height * width;
    OUT found = out[voxel];
#if HAS_IDS
    u64 best = found ? nearest[voxel] : 0;
#endif
    for (int member = bin[3]; member < bin[4] && (HAS_IDS || !found); member++) {
        const int ball = members[member];
        GLOBAL const int *box = boxes + 9 * ball;
        const u32 dz = z - box[0], dy = y - box[3], dx = x - box[6];
        if (dz >= (u32)box[1] || dy >= (u32)box[4] || dx >= (u32)box[7]) continue;
        const int k = box[2] + dz, j = box[5] + dy, i = box[8] + dx;
        if (sum(sum(scaled[k], scaled[j]), scaled[i]) > limits[ball]) continue;
#if HAS_IDS
        const u64 away = sum(sum(plain[k], plain[j]), plain[i]);
        if (found && away >= best) continue;
        best = away;
#endif
        found = ids[ball];
    }
    out[voxel] = found;
#if HAS_IDS
    nearest[voxel] = best;
#endif
}
