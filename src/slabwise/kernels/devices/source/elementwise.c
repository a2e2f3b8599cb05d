/* Runs a chain of element-wise operations on contiguous inputs of one shape.

   INPUTS declares the inputs. BODY computes `result` from their values at `i`, and sets
   `would_warn` where NumPy would. Each of `constants` holds a value of any type in its first
   bytes. */

#define CONSTANT(type, number) (*(GLOBAL const type *)(constants + number))
#define IS_FINITE(value) (value - value == 0)

KERNEL evaluate(INPUTS, GLOBAL const u64 *constants, GLOBAL OUT *out, GLOBAL int *flag, int size) {
    const int i = GLOBAL_ID;
    if (i >= size) return;
    int would_warn = 0;
    BODY
    out[i] = result;
    if (would_warn) RAISE_FLAG(flag);
}
