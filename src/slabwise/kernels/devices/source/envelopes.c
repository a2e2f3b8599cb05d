/* One pass of the distance transform along the middle axis of (outer, length, inner) values.

   A work item takes one line, with the sums and the ties of `cpu/envelopes.py`. IN and OUT are
   types. GIVEN and WANTED say what they hold. */

#define MASK 0
#define COUNTS 1
#define SQUARES 2
#define DISTANCES 3
#define FAR BITS_TO_DOUBLE((u64)2047 << 52)

HELPER double height_of(IN value, double first_step) {
#if GIVEN == MASK
    return value ? FAR : 0;
#elif GIVEN == COUNTS
    const double away = ((double)value - 1) * first_step;
    return value ? away * away : FAR;
#else
    return value;
#endif
}

/* `vertices` has the block's shape, and holds each line's stack of parabolas. The last of those
   has its vertex at `v`, and the one before it at `u`. */
KERNEL transform(
    GLOBAL const IN *block, GLOBAL OUT *out, GLOBAL int *vertices, GLOBAL const double *steps,
    int lines, int length, int inner
) {
    if (GLOBAL_ID >= lines) return;
    const int first = GLOBAL_ID / inner * length * inner + GLOBAL_ID % inner;
    block += first;
    out += first;
#if WANTED == COUNTS
    u32 count = 0;
    for (int i = 0; i < length; i++) {
        count = !block[i * inner] ? 1 : count ? count + 1 : 0;
        out[i * inner] = count;
    }
    for (int i = length - 2; i >= 0; i--) {
        const u32 own = out[i * inner];
        count = count && count < own - 1 ? count + 1 : own;
        out[i * inner] = count;
    }
#else
#define VERTEX(k) vertices[first + (k) * inner]
#define HEIGHT(at) height_of(block[(at) * inner], first_step)
#define SQUARE(at, height) (height + (at - w) * step * ((at - w) * step))
    const double first_step = steps[0], step = steps[1];
    int count = 0, u = 0, v = 0;
    double u_height = FAR, v_height = FAR;
    for (int w = 0; w < length; w++) {
        const double height = HEIGHT(w);
        if (height == FAR) continue;
        while (count >= 2) {
            const double a = (v - u) * step, b = (w - v) * step;
            if ((a + b) * v_height - b * u_height - a * height - a * b * (a + b) <= 0) break;
            count--;
            v = u, v_height = u_height;
            if (count >= 2) u = VERTEX(count - 2), u_height = HEIGHT(u);
        }
        VERTEX(count++) = w;
        u = v, u_height = v_height;
        v = w, v_height = height;
    }
    u = count > 0 ? VERTEX(0) : 0, u_height = count > 0 ? HEIGHT(u) : FAR;
    v = count > 1 ? VERTEX(1) : 0, v_height = count > 1 ? HEIGHT(v) : FAR;
    for (int w = 0, next = 2; w < length; w++) {
        double best = SQUARE(u, u_height);
        for (double other = SQUARE(v, v_height); other < best; other = SQUARE(v, v_height)) {
            best = other, u = v, u_height = v_height;
            v = next < count ? VERTEX(next) : 0, v_height = next < count ? HEIGHT(v) : FAR;
            next++;
        }
        out[w * inner] = (OUT)(WANTED == DISTANCES ? sqrt(best) : best);
    }
#endif
}
