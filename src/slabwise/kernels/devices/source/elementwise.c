/* Runs a chain of element-wise operations on contiguous inputs of one shape.

   INPUTS declares the inputs. BODY computes `result` from their values at `i`, and sets `is_upset`
   where NumPy would warn. Each of `constants` holds one value of any type in its first bytes. */

#define CONSTANT(type, number) (*(GLOBAL const type *)(constants + number))
#define IS_FINITE(value) (value - value == 0)

KERNEL evaluate(INPUTS, GLOBAL const u64 *constants, GLOBAL OUT *out, GLOBAL int *upset, int size) {
    const int i = GLOBAL_ID;
    if (i >= size) return;
    int is_upset = 0;
    BODY
    out[i] = result;
    if (is_upset) RAISE_FLAG(upset);
}
