"""Values to codes and back, four at a time, and codes to the packed stream and back."""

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
    static constexpr float LIMIT =
        (TOP % (1 << M) + (E > 0 ? 1 << M : 0)) * two_to((E > 0 ? TOP >> M : 1) - BIAS - M);

    template <bool NOISY> static u32 encode(const float* values, const float* noise, float = 0) {
        if constexpr (converts_natively(E, M, TOP) && !NOISY) {
            return __byte_perm(convert_pair<E, M>(values[0], values[1]),
                               convert_pair<E, M>(values[2], values[3]), 0x5410);
        }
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
        u32 sign_bits = gather_bytes(signs, 3) >> (7 - SIGN_BIT) & EACH_BYTE << SIGN_BIT;
        return gather_bytes(codes, 0) | sign_bits;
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
        u32 codes[4];
        for (int i = 0; i < 4; i++) {
            float value = NOISY ? fmaf(noise[i], STEP, values[i]) : values[i];
            codes[i] = bits_of(clamp(value, zero) + ROUNDER) + (int)zero;
        }
        return gather_bytes(codes, 0) & EACH_BYTE * ((1 << BITS) - 1);
    }

    static float nearest(float value, float zero) { return clamp(value, zero) + ROUNDER - ROUNDER; }

    static float decode(u32 codes, int i) {
        constexpr u32 SIGN = 1 << (BITS - 1), BASE = (150 - MANTISSA_BITS) << 23;
        u32 shifted = __byte_perm(codes ^ EACH_BYTE * SIGN, BASE, 0x7650 + i);
        return float_of(shifted) - (0x1p23f + SIGN) * STEP;
    }
};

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

PACKING = r"""
// A chunk's codes, one in each byte.
struct Codes {
    u32 fours[WIDTH / 4];
};

// A chunk's codes as they are stored: a little-endian stream of BITS each.
struct Packed {
    static constexpr int BYTES = WIDTH * BITS / 8, WORDS = (BYTES + 3) / 4;
    // Codes that do not fill whole words move in units of two bytes where those are aligned.
    static constexpr int UNIT = ALIGNED && BYTES % 2 == 0 ? 2 : 1;
    static constexpr u32 CODE = 0x00010001 * ((1 << BITS) - 1), TWO = (1 << 2 * BITS) - 1;
    u32 words[WORDS];

    static Packed of(const Codes& codes) {
        Packed packed = {};
        for (int i = 0; i < WIDTH / 4; i++) {
            u32 four = codes.fours[i], start = i * 4 * BITS;
            if (BITS == 4) {  // Bytes 0 and 2 take two codes each, which is quicker.
                u32& word = packed.words[i / 2];
                word = i % 2 ? __byte_perm(word, four + (four >> 4), 0x6420) : four + (four >> 4);
                continue;
            }
            if (BITS < 8) four = (four & CODE) | (four >> (8 - BITS) & CODE << BITS);
            if (BITS < 8) four = (four & TWO) | (four >> (16 - 2 * BITS) & ~TWO);
            packed.words[start / 32] |= four << start % 32;
            if (start % 32 + 4 * BITS > 32) packed.words[start / 32 + 1] = four >> -start % 32;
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
            } else if (BITS < 8) {
                four = __funnelshift_r(four, words[(start + 4 * BITS - 1) / 32], start % 32);
                four = (four & TWO) | (four << (16 - 2 * BITS) & TWO << 16);
                four = (four & CODE) | (four << (8 - BITS) & CODE << 8);
            }
            codes.fours[i] = four;
        }
        return codes;
    }

    void read_unit(const u8* source, int byte) {
        u32 unit = UNIT == 2 ? *(const u16*)(source + byte) : source[byte];
        words[byte / 4] |= unit << byte % 4 * 8;
    }

    void write_unit(u8* target, int byte, u32 mask = ~0u) const {
        u32 unit = words[byte / 4] >> byte % 4 * 8 & mask;
        if (UNIT == 2) *(u16*)(target + byte) = unit;
        else target[byte] = unit;
    }

    // Narrow stores are slow. Where the codes of each eight lanes lie end to end, they pass through
    // shared memory, and BITS of those lanes store WIDTH bytes each. It says whether they could.
    bool store_by_eights(u8* target, bool is_whole) const {
        __shared__ uint4 memory[THREADS * BYTES / 16];
        int member = threadIdx.x % 8;
        u8* first = target - member * BYTES;
        bool follows = (u32)(u64)first == __shfl_sync(ALL_LANES, (u32)(u64)first, 0, 8);
        if (!__all_sync(ALL_LANES, is_whole && follows && (u64)first % WIDTH == 0)) return false;
        u8* own = (u8*)memory + threadIdx.x * BYTES;
        for (int byte = 0; byte < BYTES; byte += UNIT) write_unit(own, byte);
        __syncwarp();
        if (member < BITS) {
            u32 wide[WIDTH / 4];
            load_words<WIDTH / 4, true>(wide, own + member * (WIDTH - BYTES));
            store_words<WIDTH / 4, true>(first + member * WIDTH, wide);
        }
        __syncwarp();
        return true;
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
        if (BYTES % 4 == 0 && place.count == WIDTH) {
            load_words<WORDS>(packed.words, source);
        } else if ((!ALIGNED || BYTES % 4) && place.count) {
            #pragma unroll
            for (int byte = 0; byte < BYTES; byte += UNIT)
                if (8 * byte < place.count * BITS) packed.read_unit(source, byte);
        }
        return packed;
    }

    // Every lane of the warp must call it.
    template <typename S> void store(const Job& job, const Place& place) const {
        u8* target = address<S>(job, place);
        bool is_stored = place.count == WIDTH;
        if constexpr (BYTES % 4 == 0) store_in_step<WORDS>(target, words, is_stored);
        else is_stored = store_by_eights(target, is_stored);
        if ((!ALIGNED || BYTES % 4) && place.count && !is_stored) {
            #pragma unroll
            for (int byte = 0; byte < BYTES; byte += UNIT) {
                int real_bits = min(place.count * BITS - 8 * byte, 8 * UNIT);
                if (real_bits > 0) write_unit(target, byte, (1 << real_bits) - 1);
            }
        }
    }
};
"""
