"""Values to codes and back, four at a time, and codes to the packed stream and back."""

ELEMENTS = r"""
static_assert(BITS == 4 || BITS == 6 || BITS == 8, "only codes of 4, 6 and 8 bits can be packed");
static_assert(EXPONENT_BITS == 0 || BITS == 1 + EXPONENT_BITS + MANTISSA_BITS,
              "a float is a sign, an exponent and a mantissa");

constexpr u32 EACH_BYTE = 0x01010101;

// Byte `place` of each of four words.
inline u32 gather_bytes(const u32* words, int place) {
    u32 selector = 0x40 + 0x11 * place;
    return __byte_perm(__byte_perm(words[0], words[1], selector),
                       __byte_perm(words[2], words[3], selector), 0x5410);
}

// A sign, E exponent bits and M mantissa bits. `noise`, in steps, is added to each magnitude.
template <int E, int M> struct Minifloat {
    static constexpr int BIAS = (1 << (E - 1)) - 1, SIGN_BIT = E + M;
    static_assert(E <= 5 && SIGN_BIT < 8, "a code must fit a byte, and decode through float16");

    template <bool NOISY>
    static u32 encode(const float* values, const float* noise, float largest) {
        if constexpr (converts_natively(E, M) && !NOISY) {
            return __byte_perm(convert_pair<E, M>(values[0], values[1]),
                               convert_pair<E, M>(values[2], values[3]), 0x5410);
        }
        u32 codes[4], signs[4];
        for (int i = 0; i < 4; i++) {
            float magnitude = fminf(fabsf(values[i]), largest);
            u32 exponent = max(bits_of(magnitude) >> 23, u32(128 - BIAS));
            if (NOISY) magnitude = fmaf(noise[i], float_of((exponent - M) << 23), magnitude);
            // A float whose last place is one step of this binade, and whose low bits count the
            // codes of the binades below. Adding it rounds, and leaves the code in the low byte.
            constexpr u32 BASE = ((23 - M) << 23) + (1 << 22) - ((128 - BIAS) << M);
            float rounder = float_of(exponent * ((1 << 23) + (1 << M)) + BASE);
            codes[i] = bits_of(magnitude + rounder), signs[i] = bits_of(values[i]);
            if (PER_TENSOR && values[i] != values[i]) codes[i] = 0x7F, signs[i] = 0;
        }
        u32 sign_bits = gather_bytes(signs, 3) >> (7 - SIGN_BIT) & EACH_BYTE << SIGN_BIT;
        return gather_bytes(codes, 0) | sign_bits;
    }

    // Goes by way of float16, which has room for every code's fields, subnormals included.
    static float decode(u32 codes, int i) {
        if constexpr (E == 4 && converts_natively(E, M))
            return widen<FLOAT16>(e4m3_to_float16s(codes >> 16 * (i / 2)), i % 2);
        u32 pair = __byte_perm(codes, 0, i < 2 ? 0x4140 : 0x4342);
        u32 magnitudes = pair & 0x00010001 * ((1 << SIGN_BIT) - 1);
        u32 halves = magnitudes * (1 << (10 - M)) + (pair - magnitudes) * (1 << (15 - SIGN_BIT));
        if (E == 4 && (magnitudes >> 16 * (i % 2) & 0xFF) == 0x7F) return float_of(NAN_BITS);
        return widen<FLOAT16>(halves, i % 2) * (1 << (15 - BIAS));
    }
};

// The format's own element. `zero` is the code of the value 0 under the zero-point rule.
struct Element {
    static constexpr bool IS_INTEGER = EXPONENT_BITS == 0;
    using Float = Minifloat<IS_INTEGER ? 4 : EXPONENT_BITS, IS_INTEGER ? 3 : MANTISSA_BITS>;

    template <bool NOISY> static u32 encode(const float* values, const float* noise, float zero) {
        if constexpr (!IS_INTEGER) return Float::encode<NOISY>(values, noise, LARGEST);
        u32 codes[4];
        for (int i = 0; i < 4; i++) {
            float value = NOISY ? values[i] + noise[i] : values[i];
            value = fminf(fmaxf(value, -LARGEST - 1 - zero), LARGEST - zero);
            codes[i] = bits_of(value + 0x1.8p23f) + (int)zero;  // The sum's last place is 1.
        }
        return gather_bytes(codes, 0) & EACH_BYTE * ((1 << BITS) - 1);
    }

    static float decode(u32 codes, int i) {
        if constexpr (!IS_INTEGER) return Float::decode(codes, i);
        constexpr u32 SIGN = 1 << (BITS - 1);
        u32 shifted = __byte_perm(codes ^ EACH_BYTE * SIGN, bits_of(0x1p23f), 0x7650 + i);
        return float_of(shifted) - (0x1p23f + SIGN);
    }
};

// What a code of 1 is worth under a stored scale, before any global scale.
inline float decode_scale(u32 stored) {
    float power = float_of(max(stored << 23, 0x00400000u));
    if (SCALE_IS_E8M0) return fmaf(power, 0, power);  // The top code's infinity becomes NaN.
    if (SCALE_DTYPE == BITS8) return Minifloat<4, 3>::decode(stored, 0);
    return SCALE_DTYPE == FLOAT32 ? float_of(stored) : widen<SCALE_DTYPE>(stored, 0);
}

inline u32 scale_bits(const void* scales, Unsigned index) {
    if (SCALE_DTYPE == BITS8) return ((const u8*)scales)[index];
    if (SCALE_DTYPE == FLOAT32) return ((const u32*)scales)[index];
    return ((const u16*)scales)[index];
}
"""

PACKING = r"""
static_assert(WIDTH * BITS % 32 == 0, "a chunk's codes must fill whole words");

// A chunk's codes, one in each byte.
struct Codes {
    u32 fours[WIDTH / 4];
};

// A chunk's codes as they are stored: a little-endian stream of BITS each.
struct Packed {
    static constexpr int WORDS = WIDTH * BITS / 32;
    u32 words[WORDS];

    static Packed of(Codes codes) {
        for (u32& four : codes.fours) {
            if (BITS == 4) four += four >> 4;  // Bytes 0 and 2 now hold two codes each.
            if (BITS == 6) four = (four & 0x003F003F) | (four >> 2 & 0x0FC00FC0);
            if (BITS == 6) four = (four & 0x00000FFF) | (four >> 4 & 0x00FFF000);
        }
        Packed packed;
        for (int i = 0; i < WORDS; i++) {
            const u32* fours = codes.fours + (BITS == 4 ? 2 * i : i);
            u32 selector = BITS == 4 ? 0x6420 : i == 0 ? 0x4210 : i == 1 ? 0x5421 : 0x6542;
            packed.words[i] = BITS == 8 ? fours[0] : __byte_perm(fours[0], fours[1], selector);
        }
        return packed;
    }

    Codes codes() const {
        Codes codes;
        for (int i = 0; i < WIDTH / 4; i++) {
            int start = i * 4 * BITS;
            u32 four = words[start / 32];
            if (BITS == 4) {
                four =
                    __byte_perm(four & 0x0F0F0F0F, four >> 4 & 0x0F0F0F0F, i % 2 ? 0x7362 : 0x5140);
            } else if (BITS == 6) {
                four = __funnelshift_r(four, words[(start + 23) / 32], start % 32);
                four = (four & 0x00000FFF) | (four << 4 & 0x0FFF0000);
                four = (four & 0x003F003F) | (four << 2 & 0x3F003F00);
            }
            codes.fours[i] = four;
        }
        return codes;
    }

    template <typename S> static u8* address(const Job& job, const Place& place) {
        const Extent& extent = S::extent(job);
        Unsigned row_bytes = ((Unsigned)extent.length * BITS + 7) / 8;
        Unsigned offset = place.row_number(extent) * row_bytes + (Unsigned)place.column / 8 * BITS;
        return job.operands.array<u8>(S::DATA) + offset;
    }

    template <typename S> static Packed load(const Job& job, const Place& place) {
        Packed packed = {};
        const u8* source = address<S>(job, place);
        if (place.count == WIDTH) {
            load_words<WORDS>(packed.words, source);
        } else if (!ALIGNED && place.count) {
            #pragma unroll
            for (int i = 0; i < 4 * WORDS; i++)
                if (8 * i < place.count * BITS) packed.words[i / 4] |= (u32)source[i] << i % 4 * 8;
        }
        return packed;
    }

    // Every lane of the warp must call it.
    template <typename S> void store(const Job& job, const Place& place) const {
        u8* target = address<S>(job, place);
        store_in_step<WORDS>(target, words, place.count == WIDTH);
        if (!ALIGNED && 0 < place.count && place.count < WIDTH) {
            #pragma unroll
            for (int i = 0; i < 4 * WORDS; i++) {
                int real_bits = min(place.count * BITS - 8 * i, 8);
                if (real_bits > 0) target[i] = words[i / 4] >> i % 4 * 8 & ((1 << real_bits) - 1);
            }
        }
    }
};
"""
