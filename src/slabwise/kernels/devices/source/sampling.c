/* Interpolates a contiguous block at places that an affine matrix gives, a work item for each.

   It adds in the order of `cpu/sampling.py`, and fuses where that does. RANK axes are interpolated,
   with TAPS neighbours along each. IN, OUT and WORK are types, and WORK is an integer where values
   are copied bit by bit. BY_QUADS chooses the order of the CPU's kernel of that name. */

#define CLAMP 0
#define MIRROR 1
#define REFLECT 2
#define WRAP 3
#define GRID_WRAP 4

HELPER double clamped(double value, double low, double high) {
    return value > low ? (value < high ? value : high) : low;
}

HELPER double folded(double at, int kind, double size) {
    const double last = size - 1;
    const double period = kind == WRAP ? last : kind == MIRROR ? 2 * last : 2 * size;
    const double rest = at - floor(at / period) * period;
    if (kind == WRAP) {
        return at < 0 ? at + (floor((0 - at) / period) + 1) * period : at <= last ? at : rest;
    }
    if (kind == REFLECT) return size <= rest ? period - 1 - rest : rest;
    const double turn = at <= 0 || TAPS > 1 ? last : size;
    return turn <= rest ? period - rest : rest;
}

/* A row of `axes` is, for an axis of the result: its length, its stride in `out`, and then either
   its stride in the block and -1, or 0 and where its `terms` begin. Those are what each of its
   positions adds to each coordinate, after the RANK offsets. A row of `folds` is a `Folding`, and
   the first position, the length and the stride of that axis in the block. */
KERNEL sample(
    GLOBAL const IN *block, GLOBAL OUT *out, GLOBAL const int *axes, GLOBAL const double *terms,
    GLOBAL const double *folds, GLOBAL const double *polynomials, GLOBAL const WORK *outside,
    int out_rank, int size, int start
) {
    if (GLOBAL_ID >= size) return;
    double coordinates[RANK], weights[RANK][TAPS];
    int strides[RANK];
    for (int n = 0; n < RANK; n++) coordinates[n] = terms[n];
    out += start;
    for (int axis = 0, rest = GLOBAL_ID, inner = size; axis < out_rank; axis++) {
        GLOBAL const int *own = axes + 4 * axis;
        inner /= own[0];
        const int index = rest / inner;
        rest -= index * inner;
        out += index * own[1];
        block += index * own[2];
        for (int n = 0; n < RANK && own[3] >= 0; n++) {
            coordinates[n] += terms[own[3] + index * RANK + n];
        }
    }
    for (int n = 0; n < RANK; n++) {
        GLOBAL const double *fold = folds + 9 * n;
        const int kind = (int)fold[0];
        const double length = fold[1], corner = fold[6] + (TAPS - 1) / 2, most = fold[7] - TAPS;
        double at = coordinates[n];
        if (!(fold[4] <= at && at <= fold[5])) {
            *out = stored(*outside);
            return;
        }
        if (kind >= MIRROR && kind <= WRAP) at = folded(at, kind, length);
        at = clamped(at, fold[2], fold[3]);
        if (TAPS % 2) at += 0.5;
        double knot = floor(at), first = knot - corner;
        if (kind == GRID_WRAP) {
            first = clamped(first - floor(first / length) * length, 0, most);
        } else {
            knot = clamped(knot, corner, corner + most);
            first = knot - corner;
        }
        strides[n] = (int)fold[8];
        block += (int)first * strides[n];
        const double part = at - knot;
        for (int k = 0; k < TAPS; k++) {
            double weight = TAPS > 2 ? polynomials[k * TAPS] : k ? part : 1 - part;
            for (int power = 1; power < TAPS && TAPS > 2; power++) {
                weight = fma(weight, part, polynomials[k * TAPS + power]);
            }
            weights[n][k] = weight;
        }
    }

#if TAPS == 1
    const WORK total = (WORK)*block;
#elif BY_QUADS
    double total = 0;
    for (int column = 0; column < TAPS; column++) {
        double sum = 0;
        for (int plane = 0; plane < COUNT / (TAPS * TAPS); plane++) {
            GLOBAL const IN *line = block + column * strides[RANK - 1];
            double weight = 1;
            for (int n = 0, each = COUNT / (TAPS * TAPS * TAPS); n < RANK - 2; n++, each /= TAPS) {
                weight *= weights[n][plane / each % TAPS];
                line += plane / each % TAPS * strides[n];
            }
            double rows = *line * weights[RANK - 2][0];
            for (int k = 1; k < TAPS; k++) {
                rows = fma((double)line[k * strides[RANK - 2]], weights[RANK - 2][k], rows);
            }
            sum = fma(rows, weight, sum);
        }
        total = fma(sum, weights[RANK - 1][column], total);
    }
#else
    /* Each neighbour joins the sum along the last axis, and each full sum that of the one before. */
    double sums[RANK];
#pragma unroll 8
    for (int neighbour = 0; neighbour < COUNT; neighbour++) {
        int offset = 0;
        for (int n = RANK - 1, rest = neighbour; n >= 0; n--, rest /= TAPS) {
            offset += rest % TAPS * strides[n];
        }
        double value = block[offset];
        for (int n = RANK - 1, rest = neighbour; n >= 0; n--, rest /= TAPS) {
            const int k = rest % TAPS;
            value = sums[n] = k ? fma(value, weights[n][k], sums[n]) : value * weights[n][0];
            if (k < TAPS - 1) break;
        }
    }
    const double total = sums[0];
#endif
    *out = stored(total);
}
