/* One pass along the middle axis of a contiguous block of (outer, size, inner) values.

   Neighbouring work items write neighbouring values, and read ones that are as close, whichever
   the axis. Terms are added in the CPU's order.

   IN, OUT and WORK are types. OPERATION is one of those below. ROUNDS or TRUNCATES is 1 for an
   integer result. */

#define COPY 0
#define TABLE 1
#define FILTER 2
#define MEAN 3
#define MINIMUM 4
#define MAXIMUM 5

/* Output i uses `taps` of `rows`, from i * `row_step` on; -1 stands for the border's constant.
   `constants` are that, the sign of a pair's second term, and the range to saturate at.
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
    WORK total = AT(0);
    for (int k = 1; k < taps; k++) total += AT(k);
    total /= (WORK)taps;
#else
    WORK total = AT(0);
    for (int k = 1; k < taps; k++) {
        const WORK value = AT(k);
        if ((OPERATION == MINIMUM ? value < total : value > total) || value != value) total = value;
    }
#endif

    GLOBAL OUT *result = out + ((outer * length + i) * inner + j);
#if ROUNDS
    total = total != total ? (WORK)0 : total + (total < 0 ? (WORK)-0.5f : (WORK)0.5f);
    const WORK low = constants[2], high = constants[3];
    *result = (OUT)(total < low ? low : total > high ? high : total);
#elif TRUNCATES
    /* What no int holds gives what an x86 processor makes of it. */
    const WORK end = (WORK)2147483648.0f;
    *result = (OUT)(total > -end && total < end ? (int)total : -2147483647 - 1);
#else
    *result = (OUT)total;
#endif
}
