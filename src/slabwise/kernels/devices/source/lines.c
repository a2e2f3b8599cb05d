/* One pass along the middle axis of a contiguous block of (outer, size, inner) values.

   Neighbouring work items write neighbouring values, and read ones that are as close, whichever
   the axis. Terms are added in the CPU's order.

   IN, OUT and WORK are types. OPERATION is one of those below. */

#define COPY 0
#define TABLE 1
#define FILTER 2
#define MEAN 3
#define MINIMUM 4
#define MAXIMUM 5

/* Output i uses `taps` of `rows`, from i * `row_step` on; -1 stands for the border's constant.
   `constants` are that, and the sign of a pair's second term.
   `is_narrow` is 1 where `inner` is too short to occupy a group. */
KERNEL along(
    GLOBAL const IN *block, GLOBAL OUT *out, GLOBAL const int *rows, GLOBAL const WORK *weights,
    GLOBAL const WORK *constants, int size, int length, int inner, int taps, int row_step,
    int groups_per_line, int is_narrow
) {
    const int line = GROUP_ID / groups_per_line;
    const int place = GROUP_ID % groups_per_line * GROUP_SIZE + LOCAL_ID;
    const int outer = is_narrow ? line : line / length;
    const int i = !is_narrow ? line % length : inner == 1 ? place : place / inner;
    const int j = is_narrow ? place - i * inner : place;
    if (i >= length || j >= inner) return;
    GLOBAL const IN *values = block + (outer * size * inner + j);
    GLOBAL const int *own = rows + i * row_step;
#define AT(k) (own[k] < 0 ? constants[0] : (WORK)values[own[k] * inner])

#if OPERATION == COPY
    WORK total = AT(0);
#elif OPERATION == TABLE
    WORK total = weights[i * taps] * AT(0);
    for (int k = 1; k < taps; k++) total += weights[i * taps + k] * AT(k);
#elif OPERATION == FILTER
    const int radius = taps / 2;
    WORK total = weights[0] * AT(radius);
    for (int k = radius; k > 0; k--) {
        total += weights[k] * (AT(radius - k) + constants[1] * AT(radius + k));
    }
#elif OPERATION == MEAN
    /* Each bit of `taps` stands for a stretch, which is added up in pairs, and pairs of pairs. */
    WORK total = 0, waiting[24];
    for (int bit = 0, k = 0; taps >> bit; bit++) {
        if (!(taps >> bit & 1)) continue;
        for (int n = 0; n < 1 << bit; n++, k++) {
            WORK sum = AT(k);
            int level = 0;
            for (; n >> level & 1; level++) sum = waiting[level] + sum;
            waiting[level] = sum;
        }
        total = k == 1 << bit ? waiting[bit] : total + waiting[bit];
    }
    total /= (WORK)taps;
#else
    WORK total = AT(0);
    for (int k = 1; k < taps; k++) {
        const WORK value = AT(k);
        if ((OPERATION == MINIMUM ? value < total : value > total) || value != value) total = value;
    }
#endif

    out[(outer * length + i) * inner + j] = stored(total);
}
