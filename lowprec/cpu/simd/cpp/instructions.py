"""What the GPU's text takes from CUDA and PTX, as plain C++ that a compiler can vectorize."""

BUILT_INS = r"""
#define __device__
// A loop is vectorized only if all that it calls is inlined, so only these two kinds are not.
#define EXPORT extern "C" __attribute__((visibility("default"), noinline, flatten))
#define APART __attribute__((noinline, flatten))
#define PRAGMA(text) _Pragma(#text)
#define UNROLL(turns) PRAGMA(GCC unroll turns)
// No turn of the loop depends on another. The others add the lanes to use, or the count of turns.
#if defined(__clang__)
#define SIMD PRAGMA(clang loop vectorize(assume_safety))
#define SIMD_BY(lanes) SIMD PRAGMA(clang loop vectorize_width(lanes) interleave_count(1))
#define SIMD_OVER(turns) \
    SIMD PRAGMA(clang loop vectorize_width(min(turns, LANES)) \
                    interleave_count(max(turns / LANES, 1)))
#else
#define SIMD PRAGMA(GCC ivdep)
#define SIMD_BY(lanes) SIMD
#define SIMD_OVER(turns) SIMD PRAGMA(GCC unroll 1)
#endif
#pragma clang attribute push(__attribute__((always_inline)), apply_to = function)

using Unsigned = u64;
constexpr int ARCH = 0;
struct uint4 {
    u32 x, y, z, w;
};

// At any alignment.
template <typename T> inline T read(const void* address) {
    T value;
    __builtin_memcpy(&value, address, sizeof value);
    return value;
}
template <typename T> inline void write(void* address, T value) {
    __builtin_memcpy(address, &value, sizeof value);
}

inline u32 __float_as_uint(float value) { return read<u32>(&value); }
inline float __uint_as_float(u32 bits) { return read<float>(&bits); }
template <typename T> constexpr T min(T a, T b) { return a < b ? a : b; }
template <typename T> constexpr T max(T a, T b) { return a > b ? a : b; }
constexpr i64 ceil_div(i64 count, i64 step) { return (count + step - 1) / step; }
constexpr i64 round_up(i64 count, i64 step) { return ceil_div(count, step) * step; }

#define fabsf __builtin_fabsf
#define rintf __builtin_rintf
// Like CUDA's, these two drop a NaN that comes first. The text has none that comes second.
#define fminf min<float>
#define fmaxf max<float>
#define fmaf multiply_add

// The text fuses only exact products, since NumPy must get the same by two steps.
inline float multiply_add(float a, float b, float c) { return a * b + c; }

inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
    auto byte = [&](int place) {
        u32 from = selector >> 4 * place & 7;
        return ((from < 4 ? low : high) >> from % 4 * 8 & 0xFF) << 8 * place;
    };
    return byte(0) | byte(1) | byte(2) | byte(3);
}
"""

END = "#pragma clang attribute pop\n"

INSTRUCTIONS = r"""
inline float saturate(float value, float largest) {  // It keeps a NaN.
    return min(largest, max(-largest, value));
}

// round(a * b) + even, or 0 if that is negative. The GPU's way would make slow subnormals.
inline int round_product(float a, float b, int even) {
    constexpr float ROUNDER = 0x1.8p23f;
    return max<int>(bits_of(a * b + (ROUNDER + even)), bits_of(ROUNDER)) - bits_of(ROUNDER);
}

inline u32 clamp_to_bytes(const int* numbers) {
    auto byte = [&](int place) { return u32(min(max(numbers[place], 0), 255)) << 8 * place; };
    return byte(0) | byte(1) | byte(2) | byte(3);
}

// The low (0) or high (1) half of a pair of 16-bit floats.
template <Dtype TYPE> inline float widen(u32 pair, int half) {
    u32 bits = pair >> 16 * half & 0xFFFF;
    if (TYPE == BFLOAT16) return float_of(bits << 16);
#if defined(__clang__) && (defined(__F16C__) || defined(__aarch64__))
    return __builtin_bit_cast(_Float16, u16(bits));
#endif
    constexpr int REBIAS = 112 << 23;
    int moved = (bits & 0x7FFF) << 13;
    int normal = moved + (moved >= 31 << 23 ? 2 * REBIAS : REBIAS);
    int subnormal = bits_of(float_of(moved + REBIAS + (1 << 23)) - 0x1p-14f);
    return float_of((moved < 1 << 23 ? subnormal : normal) | bits >> 15 << 31);
}

// The nearest 16-bit float.
template <Dtype TYPE> inline u32 round_to(float value) {
    u32 bits = bits_of(value);
    if (TYPE == BFLOAT16)
        return value != value ? NAN_BITS >> 16 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#if defined(__clang__) && (defined(__F16C__) || defined(__aarch64__))
    return __builtin_bit_cast(u16, _Float16(value));
#endif
    // A sum with `rounder` has one step of the binade as its last place.
    float magnitude = min(fabsf(value), 0x1p16f);
    u32 binade = max(bits_of(magnitude) >> 23, 113u), rounder = (binade + 13) << 23;
    u32 code = bits_of(magnitude + float_of(rounder)) - rounder + ((binade - 113) << 10);
    return value != value ? 0x7E00 : code | bits >> 31 << 15;
}

template <Dtype TYPE> inline u32 narrow(float value) {
    return round_to<TYPE>(saturate(value, largest_of<TYPE>()));
}

// The rest are named only where a GPU has them.
constexpr bool converts_natively(int, int, int) { return false; }
template <int E, int M> u32 convert_four(const float*);
template <Dtype TYPE> u32 fma_pairs(u32, u32, u32);
u32 smaller_pairs(u32, u32), signs_of_pairs(u32, u32);
u32 magnitudes_of_pair(u32), e4m3_to_float16s(u16);
"""
