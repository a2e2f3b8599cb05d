/* All that differs between OpenCL C and CUDA. Neither may fuse a multiplication with an addition
   unasked, or the bits would differ from the CPU's; CUDA is told so by a compiler option. */

#ifdef __OPENCL_VERSION__
#pragma OPENCL FP_CONTRACT OFF
/* Some compilers remark on conditions that a kernel's types make constant, in spite of -w. */
#pragma clang diagnostic ignored "-Weverything"
#if HAS_FLOAT64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#define KERNEL __kernel void
#define GLOBAL __global
#define HELPER static inline
#define GROUP_ID ((int)get_group_id(0))
#define LOCAL_ID ((int)get_local_id(0))
#define COMPARE_AND_SWAP atomic_cmpxchg
#define BITS_TO_DOUBLE as_double
#define DOUBLE_TO_BITS as_ulong
typedef long i64;
typedef ulong u64;
#else
#define KERNEL extern "C" __global__ void
#define GLOBAL
#define HELPER static __device__ inline
#define GROUP_ID ((int)blockIdx.x)
#define LOCAL_ID ((int)threadIdx.x)
#define COMPARE_AND_SWAP(place, old, value) atomicCAS((int *)(place), old, value)
#define BITS_TO_DOUBLE(bits) __longlong_as_double((long long)(bits))
#define DOUBLE_TO_BITS(value) ((unsigned long long)__double_as_longlong(value))
typedef long long i64;
typedef unsigned long long u64;
#endif

#define GLOBAL_ID (GROUP_ID * GROUP_SIZE + LOCAL_ID)
#define RAISE_FLAG(flag) COMPARE_AND_SWAP(flag, 0, 1)

/* A dtype's kind and bits. NumPy's own names would be OpenCL's vectors. */
typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef float f32;
#if HAS_FLOAT64
typedef double f64;
#else
#define double this_device_has_no_float64
#endif

/* A kernel that computes in WORK and gives OUT converts as CONVERSION says. Rounding saturates at
   -LOWEST and HIGHEST. */
#ifdef CONVERSION
#define CASTS 0
#define TRUNCATES 1
#define ROUNDS 2
HELPER OUT stored(WORK value) {
#if CONVERSION == ROUNDS
    const WORK low = -(WORK)LOWEST, high = (WORK)HIGHEST;
    value = value != value ? (WORK)0 : value + (value < 0 ? (WORK)-0.5f : (WORK)0.5f);
    return (OUT)(value < low ? low : value > high ? high : value);
#elif CONVERSION == TRUNCATES
    /* What no int holds gives what an x86 processor makes of it. */
    const WORK end = (WORK)2147483648.0f;
    return (OUT)(value > -end && value < end ? (int)value : -2147483647 - 1);
#else
    return (OUT)value;
#endif
}
#endif
