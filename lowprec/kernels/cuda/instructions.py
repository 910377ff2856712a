"""Types, and the PTX that any kernel may use. Where an older GPU lacks it, plain C stands in."""

DTYPES = (
    *("FLOAT16", "BFLOAT16", "FLOAT32", "FLOAT64"),
    *(f"{kind}{bits}" for kind in ("INT", "BITS") for bits in (8, 16, 32, 64)),
)
ORDERS = ("ROW_MAJOR", "COLUMN_MAJOR", "BLOCKED")

TYPES = rf"""
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

enum Dtype {{ {", ".join(DTYPES)} }};
enum Kind {{ INTEGER, FLOAT, TABLE }};  // Of an element.
enum Activation {{ SILU, GELU, GELU_TANH }};
enum Order {{ {", ".join(ORDERS)} }};
"""

NUMBERS = r"""
constexpr u32 NAN_BITS = 0x7FC00000;
constexpr float FLOAT32_MAX = 0x1.fffffep127f;
constexpr float SMALLEST_NORMAL = 0x1p-126f;

constexpr float two_to(int power) {
    float value = 1;
    for (int i = 0; i < (power < 0 ? -power : power); i++) value *= power < 0 ? 0.5f : 2;
    return value;
}

inline u32 bits_of(float value) { return __float_as_uint(value); }
inline float float_of(u32 bits) { return __uint_as_float(bits); }
inline bool is_finite(float value) { return fabsf(value) <= FLOAT32_MAX; }

template <Dtype TYPE> constexpr float largest_of() {
    return TYPE == FLOAT16 ? 65504.0f : TYPE == BFLOAT16 ? 0x1.fep127f : FLOAT32_MAX;
}
"""

INSTRUCTIONS = r"""
constexpr u32 ALL_LANES = 0xFFFFFFFF;

// round(a * b) + even, as the bits of a subnormal float, in one instruction that spares the integer
// units. A negative sum is some negative integer.
inline int round_product(float a, float b, int even) {
    return bits_of(fmaf(a, b * float_of(1), float_of(even)));
}

// Unlike fmaxf and fminf, these two keep a NaN.
inline float max_or_nan(float a, float b) {
    if constexpr (ARCH < 80) return a > b || a != a ? a : b;
    else asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

inline float saturate(float value, float largest) {
    if constexpr (ARCH < 86) return fabsf(value) > largest ? copysignf(largest, value) : value;
    else asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(value) : "f"(largest));
    return value;
}

// Comparisons of two 16-bit floats at once, which keep a NaN. They need sm_86.
enum Extreme { LARGER, SMALLER, LARGER_MAGNITUDE };

template <Dtype TYPE, Extreme WHICH> inline u32 extreme_of_pairs(u32 a, u32 b) {
    if constexpr (TYPE == FLOAT16) {
        if constexpr (WHICH == LARGER) asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        else if constexpr (WHICH == SMALLER) asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        else asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
        if constexpr (WHICH == LARGER) asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        else if constexpr (WHICH == SMALLER) asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        else asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
}

// Of positive bfloat16s. Hopper orders three such pairs at once, as integers. It needs sm_80.
inline u32 smaller_pairs(u32 a, u32 b) {
    if constexpr (ARCH < 90) return extreme_of_pairs<BFLOAT16, SMALLER>(a, b);
    else asm("min.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// It needs sm_80.
inline u32 magnitudes_of_pair(u32 bfloat16s) {
    asm("abs.bf16x2 %0, %0;" : "+r"(bfloat16s));
    return bfloat16s;
}

// A byte for each of four 16-bit floats: all ones where it is negative.
inline u32 signs_of_pairs(u32 first, u32 second) {
    asm("prmt.b32 %0, %0, %1, 0xFDB9;" : "+r"(first) : "r"(second));
    return first;
}

// Four integers, each clamped to an unsigned byte.
inline u32 clamp_to_bytes(const int* numbers) {
    u32 bytes = 0;
    for (int i = 2; i >= 0; i -= 2)
        asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;"
            : "+r"(bytes)
            : "r"(numbers[i + 1]), "r"(numbers[i]));
    return bytes;
}

// The low (0) or high (1) half of a pair of 16-bit floats.
template <Dtype TYPE> inline float widen(u32 pair, int half) {
    if constexpr (TYPE == BFLOAT16) return float_of(half ? pair & 0xFFFF0000 : pair << 16);
    u16 low, high;
    float value;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half ? high : low));
    return value;
}

// The nearest 16-bit float.
template <Dtype TYPE> inline u16 round_to(float value) {
    u32 bits = bits_of(value);
    u16 result = value != value ? NAN_BITS >> 16 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    if constexpr (TYPE == FLOAT16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(value));
    return result;
}

// The same, saturating.
template <Dtype TYPE> inline u16 narrow(float value) {
    return round_to<TYPE>(saturate(value, largest_of<TYPE>()));
}

// Two at once. Beyond the range a value becomes the largest, or else infinity.
template <Dtype TYPE, bool SATURATES> inline u32 round_pair(float low, float high) {
    u32 pair;
    if constexpr (ARCH < 80) {
        auto round = SATURATES ? narrow<TYPE> : round_to<TYPE>;
        pair = round(low) | (u32)round(high) << 16;
    } else if constexpr (TYPE == FLOAT16 && SATURATES)
        asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else if constexpr (SATURATES)
        asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else if constexpr (TYPE == FLOAT16)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// On two 16-bit floats at once. Adding -0 changes nothing. It needs sm_80.
template <Dtype TYPE> inline u32 fma_pairs(u32 a, u32 b, u32 c = 0x80008000) {
    if constexpr (TYPE == FLOAT16) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// These two are one instruction each. They miss by 2 in the last place, and flush subnormals.
inline float rough_exp2(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

inline float rough_reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

// From sm_90 a kernel may start before the one in front of it ends. Until it has waited for that
// one it may only fetch to the L2 cache, which later writes keep up to date.
inline void await_earlier_kernel() {
    if constexpr (ARCH >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// These two make a sector the last thing that the L2 cache would evict.
inline void fetch_and_hold(const void* address) {
    if constexpr (ARCH >= 80) asm volatile("prefetch.global.L2::evict_last [%0];" ::"l"(address));
}

template <typename T> inline void store_and_hold(T* target, u32 bits) {
    if constexpr (ARCH >= 80) {
        u64 hint;
        asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(hint));
        if constexpr (sizeof(T) == 1)
            asm volatile("st.global.L2::cache_hint.u8 [%0], %1, %2;"
                         ::"l"(target), "r"(bits), "l"(hint));
        else if constexpr (sizeof(T) == 2)
            asm volatile("st.global.L2::cache_hint.u16 [%0], %1, %2;"
                         ::"l"(target), "r"(bits), "l"(hint));
        else
            asm volatile("st.global.L2::cache_hint.u32 [%0], %1, %2;"
                         ::"l"(target), "r"(bits), "l"(hint));
    } else {
        *target = bits;
    }
}

// Whether this GPU converts to a float with E exponent and M mantissa bits, finite up to code TOP.
constexpr bool converts_natively(int E, int M, int TOP) {
    int type = 10 * E + M;
    if (type == 43 || type == 52) return ARCH >= 89 && TOP == (type == 43 ? 0x7E : 0x7B);
    return HAS_FP4 && (type == 23 || type == 32 || type == 21) && TOP + 1 == 1 << (E + M);
}

// Two codes, one in each byte: nearest, saturating, and 0x7F for an 8-bit NaN.
template <int E, int M> inline u16 convert_pair(float low, float high) {
    u16 pair;
    if constexpr (E == 4)
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else if constexpr (E == 5)
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else if constexpr (E == 3)
        asm("cvt.rn.satfinite.e3m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else if constexpr (M == 3)
        asm("cvt.rn.satfinite.e2m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else {
        asm("{ .reg .b8 both; cvt.rn.satfinite.e2m1x2.f32 both, %1, %2; cvt.u16.u8 %0, both; }"
            : "=h"(pair)
            : "f"(high), "f"(low));
        pair = (pair | pair << 4) & 0x0F0F;
    }
    return pair;
}

// The compiler merges the halves within the conversions only if they are joined like this.
template <int E, int M> inline u32 convert_four(const float* values) {
    u16 low = convert_pair<E, M>(values[0], values[1]);
    u16 high = convert_pair<E, M>(values[2], values[3]);
    u32 four;
    asm("mov.b32 %0, {%1, %2};" : "=r"(four) : "h"(low), "h"(high));
    return four;
}

// Two e4m3 codes as two float16s. It needs sm_89.
inline u32 e4m3_to_float16s(u16 codes) {
    u32 pair = 0;
    if constexpr (ARCH >= 89) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
    return pair;
}
"""
