"""Values to codes and back, four at a time."""

ELEMENTS = r"""
static_assert(2 <= BITS && BITS <= 8, "a code is held in a byte");
static_assert(KIND != FLOAT || BITS == 1 + EXPONENT_BITS + MANTISSA_BITS,
              "a float is a sign, an exponent and a mantissa");

constexpr u32 EACH_BYTE = 0x01010101;

// Byte `place` of each of four words.
inline u32 gather_bytes(const u32* words, int place) {
    u32 selector = 0x40 + 0x11 * place;
    return __byte_perm(__byte_perm(words[0], words[1], selector),
                       __byte_perm(words[2], words[3], selector), 0x5410);
}

// Each kind of element has the same three functions. `noise` is in steps, and `zero` is the code of
// 0 under the zero-point rule. `nearest` is what the nearest code is worth above that one.

// A sign, E exponent bits and M mantissa bits, finite up to code TOP.
template <int E, int M, int TOP> struct Minifloat {
    static constexpr int BIAS = E ? (1 << E) / 2 - 1 : 0, SIGN_BIT = E + M;
    static constexpr bool IS_E2M1 = E == 2 && M == 1 && TOP == 7;
    static constexpr float LIMIT =
        (TOP % (1 << M) + (E > 0 ? 1 << M : 0)) * two_to((E > 0 ? TOP >> M : 1) - BIAS - M);

    // With the fastest means that give the bytes of `encode_any`.
    template <bool NOISY> static u32 encode(const float* values, const float* noise, float = 0) {
        if constexpr (NOISY) return encode_any<true>(values, noise);
        else if constexpr (converts_natively(E, M, TOP)) return convert_four<E, M>(values);
        else if constexpr (ARCH >= 89 && SIGN_BIT < 7 && (M == 2 || M == 3))
            return encode_through_fp8(values);
        else if constexpr (IS_E2M1) return magnitudes_by_lines(values) | signs_of(values);
        else return encode_any<false>(values, noise);
    }

    // The lowest binades of the FP8 type with this mantissa have the same codes.
    static u32 encode_through_fp8(const float* values) {
        constexpr float REBIAS = two_to(BIAS - (M == 3 ? 7 : 15));
        float moved[4];
        for (int i = 0; i < 4; i++) moved[i] = saturate(values[i], LIMIT) * REBIAS;
        u32 four = convert_four<7 - M, M>(moved);
        return four & EACH_BYTE * 0x7F | moved_signs(four);
    }

    // The code of a magnitude a is the least of 2a, a + 2, a / 2 + 4 and 7, each rounded.
    static u32 magnitudes_by_lines(const float* values) {
        constexpr int BASE = 255 - TOP;  // Clamping to a byte then stops at the top code.
        int codes[4];
        for (int i = 0; i < 4; i++) {
            float half = fabsf(values[i]) * 0.5f;
            codes[i] = min(min(round_product(half, 4, BASE), round_product(half, 2, BASE + 2)),
                           round_product(half, 1, BASE + 4));
        }
        return clamp_to_bytes(codes) & EACH_BYTE * TOP;
    }

    // The same for two pairs of bfloat16s times a power of two, which needs no float32. The last
    // place of a sum with 32 is a quarter, so its low byte counts quarters. It needs sm_80.
    static u32 magnitudes_by_lines(const u32* pairs, float power_of_two) {
        constexpr u32 BOTH = 0x00010001, BASE = 0x4200 * BOTH;
        auto slope = [&](float steps) {
            return __byte_perm(bits_of(power_of_two * (steps / 4)), 0, 0x3232);
        };
        u32 codes[2];
        for (int i = 0; i < 2; i++) {
            auto line = [&](float steps, int start) {
                u32 magnitudes = magnitudes_of_pair(pairs[i]);
                return fma_pairs<BFLOAT16>(magnitudes, slope(steps), BASE + start * BOTH);
            };
            codes[i] = smaller_pairs(smaller_pairs(line(2, 0), line(1, 2)),
                                     smaller_pairs(line(0.5f, 4), BASE + TOP * BOTH));
        }
        return __byte_perm(codes[0], codes[1], 0x6420);
    }

    static u32 moved_signs(u32 bytes) { return bytes >> (7 - SIGN_BIT) & EACH_BYTE << SIGN_BIT; }
    static u32 signs_of(const float* values) {
        u32 words[4];
        for (int i = 0; i < 4; i++) words[i] = bits_of(values[i]);
        return moved_signs(gather_bytes(words, 3));
    }
    static u32 signs_of(const u32* pairs) {
        return signs_of_pairs(pairs[0], pairs[1]) & EACH_BYTE << SIGN_BIT;
    }

    template <bool NOISY> static u32 encode_any(const float* values, const float* noise) {
        u32 codes[4], signs[4];
        for (int i = 0; i < 4; i++) {
            float magnitude = fminf(fabsf(values[i]), LIMIT);
            u32 exponent = max(bits_of(magnitude) >> 23, u32(128 - BIAS));
            if (NOISY) magnitude = fmaf(noise[i], float_of((exponent - M) << 23), magnitude);
            // A float whose last place is one step of this binade, and whose low bits count the
            // codes of the binades below. Adding it rounds, and leaves the code in the low byte.
            constexpr u32 BASE = ((23 - M) << 23) + (1 << 22) - ((128 - BIAS) << M);
            float rounder = float_of(exponent * ((1 << 23) + (1 << M)) + BASE);
            codes[i] = bits_of(magnitude + rounder), signs[i] = bits_of(values[i]);
            if (PER_TENSOR && values[i] != values[i]) codes[i] = 0x7F, signs[i] = 0;
        }
        return gather_bytes(codes, 0) | moved_signs(gather_bytes(signs, 3));
    }

    // Of a magnitude.
    static float nearest(float value, float) {
        value = fminf(value, LIMIT);
        float binade = fmaxf(float_of(bits_of(value) & 0x7F800000), two_to(1 - BIAS));
        return fmaf(binade, -two_to(23 - M), fmaf(binade, two_to(23 - M), value));
    }

    // It moves the fields into a wider float, which has room for their subnormals too.
    static float decode(u32 codes, int i) {
        constexpr bool IS_FINITE = TOP + 1 == 1 << SIGN_BIT, IS_IEEE = (TOP + 1) % (1 << M) == 0;
        constexpr bool IS_FLOAT16 = E == 5 && TOP + 1 == 31 << M;  // Its top bits, NaN and all.
        if constexpr (E == 4 && M == 3 && converts_natively(E, M, TOP))
            return widen<FLOAT16>(e4m3_to_float16s(codes >> 16 * (i / 2)), i % 2);
        u32 pair = __byte_perm(codes, 0, i < 2 ? 0x4140 : 0x4342);
        u32 magnitudes = pair & 0x00010001 * ((1 << SIGN_BIT) - 1);
        constexpr bool FITS = E < 5 || IS_FLOAT16;
        u32 halves = magnitudes * (1 << ((FITS ? 10 : 7) - M));
        halves += (pair - magnitudes) * (1 << (15 - SIGN_BIT));
        constexpr float REBIAS = two_to((FITS ? 15 : 127) - BIAS);
        float value = widen<(FITS ? FLOAT16 : BFLOAT16)>(halves, i % 2) * REBIAS;
        u32 magnitude = magnitudes >> 16 * (i % 2) & 0xFF;
        if (IS_FINITE || IS_FLOAT16 || magnitude <= TOP) return value;
        return IS_IEEE && magnitude == TOP + 1 ? value * FLOAT32_MAX * 2 : float_of(NAN_BITS);
    }
};
using E4M3 = Minifloat<4, 3, 0x7E>;
using Floats = Minifloat<EXPONENT_BITS, MANTISSA_BITS, LARGEST_CODE>;

// Two's complement, with a point before the last MANTISSA_BITS.
struct Integers {
    static constexpr float STEP = two_to(-MANTISSA_BITS);
    static constexpr float ROUNDER = 0x1.8p23f * STEP;  // The last place of a sum with it is STEP.

    static float clamp(float value, float zero) {
        return fminf(fmaxf(value, -LARGEST - STEP - zero), LARGEST - zero);
    }

    template <bool NOISY> static u32 encode(const float* values, const float* noise, float zero) {
        // Codes are counted from the least, so that clamping to a byte stops at that one.
        constexpr int HALF = 1 << (BITS - 1);
        int counts[4];
        for (int i = 0; i < 4; i++) {
            float value = NOISY ? fmaf(noise[i], STEP, values[i]) : values[i];
            int& count = counts[i];
            if (HAS_ZERO_POINT) {  // It is added last, since an odd one would move ties.
                count = round_product(clamp(value, zero), 1 / STEP, 256) - 256 + HALF + (int)zero;
            } else {
                count = round_product(value, 1 / STEP, HALF);
                if (BITS < 8) count = min(count, 2 * HALF - 1);
            }
        }
        return clamp_to_bytes(counts) ^ EACH_BYTE * HALF;
    }

    static float nearest(float value, float zero) { return clamp(value, zero) + ROUNDER - ROUNDER; }

    static float decode(u32 codes, int i) {
        constexpr u32 SIGN = 1 << (BITS - 1), BASE = (150 - MANTISSA_BITS) << 23;
        u32 shifted = __byte_perm(codes ^ EACH_BYTE * SIGN, BASE, 0x7650 + i);
        return float_of(shifted) - (0x1p23f + SIGN) * STEP;
    }
};
"""

LEVELS = r"""
// Indices into LEVELS, found by a binary search of the midpoints that follow them. A tie goes down.
struct Levels {
    static constexpr int COUNT = 1 << BITS;

    // A search of global memory would spend half its instructions on 64-bit addresses.
    static float* table() {
        __shared__ float copy[2 * COUNT];
        return copy;
    }

    // Every thread of the block must call it before any encodes.
    static void prepare() {
        for (int i = threadIdx.x; i < 2 * COUNT - 1; i += THREADS) table()[i] = LEVELS[i];
        __syncthreads();
    }

    static const float* at(u32 bytes) { return (const float*)((u8*)table() + bytes); }

    // Four times the code. It is summed as a subnormal float, since the integer units are busier.
    template <bool NOISY> static u32 find(float value, float noise) {
        float found = 0;
        #pragma unroll
        for (int half = COUNT / 2; half > 0; half /= 2) {
            auto entry = [&](int skip) {  // The first needs no load.
                return (half < COUNT / 2 ? at(bits_of(found)) : LEVELS)[skip + half - 1];
            };
            float moved = NOISY ? value + noise * (entry(1) - entry(0)) : value;
            found = fmaf(moved > entry(COUNT), float_of(4 * half), found);
        }
        return bits_of(found);
    }

    template <bool NOISY> static u32 encode(const float* values, const float* noise, float) {
        u32 four = 0;
        for (int i = 0; i < 4; i++)
            four += find<NOISY>(values[i], NOISY ? noise[i] : 0) / 4 << 8 * i;
        return four;
    }

    static float nearest(float value, float) { return *at(find<false>(value, 0)); }
    static float decode(u32 codes, int i) { return LEVELS[__byte_perm(codes, 0, 0x4440 + i)]; }
};
"""

OF_FORMAT = r"""
template <Kind> struct OfKind : Levels {};
template <> struct OfKind<INTEGER> : Integers {};
template <> struct OfKind<FLOAT> : Floats {};
using Element = OfKind<KIND>;  // The format's own.

// What a code of 1 is worth under a stored scale, before any global scale.
inline float decode_scale(u32 stored) {
    float power = float_of(max(stored << 23, 0x00400000u));
    if (SCALE_IS_E8M0) return fmaf(power, 0, power);  // The top code's infinity becomes NaN.
    if (SCALE_DTYPE == BITS8) return E4M3::decode(stored, 0);
    return SCALE_DTYPE == FLOAT32 ? float_of(stored) : widen<SCALE_DTYPE>(stored, 0);
}

inline u32 scale_bits(const void* scales, Unsigned index) {
    if (SCALE_DTYPE == BITS8) return ((const u8*)scales)[index];
    if (SCALE_DTYPE == FLOAT32) return ((const u32*)scales)[index];
    return ((const u16*)scales)[index];
}
"""
