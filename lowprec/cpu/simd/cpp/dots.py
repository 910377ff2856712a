"""A few tokens by rows of packed weights, which are decoded in registers.

Decoding leaves values in whatever lanes are cheapest, and `arrange` puts a token in the same order.
Codes of four bits are read as stored, and all others from a byte each.
"""

TURN = r"""
// One turn of a loop takes whole vectors of codes, and whole spans.
constexpr int STEP = 8 * LANES, TURN = max(SPAN, STEP), TURN_BYTES = BITS == 4 ? TURN / 2 : TURN;
using Sums = Vector<float>;

// The low (0) or high (1) four bits of each byte.
inline Bytes nibbles(const u8* codes, int half) {
    return (Bytes)(read<Vector<u16>>(codes) >> 4 * half) & 15;
}

// `byte` of what each code is worth.
template <typename F> inline Bytes table_of(F byte) {
    Bytes table;
    unrolled<VECTOR_BYTES>([&](auto i) { table[int(i)] = byte(VALUES[i % 16 % (1 << BITS)]); });
    return table;
}

// Each lane's step, out of a turn's. `place` says which of its values the lane holds.
template <int (*place)(int, int), int VECTOR> inline Sums steps_at(const float* steps) {
    if constexpr (place(VECTOR, 0) / SPAN == place(VECTOR, LANES - 1) / SPAN)
        return steps[place(VECTOR, 0) / SPAN] - Sums{};
    Sums all = read<Sums>(steps);
    return shuffled(all, all, [](int lane) { return place(VECTOR, lane) / SPAN; });
}
"""

FLOATS = r"""
constexpr int VECTORS = TURN / LANES, TOKEN_BYTES = 4 * TURN;

constexpr int place(int vector, int lane) {
    int start = vector / 8 * STEP, own = vector % 8, sixteen = start + lane / 4 * 32;
    if (BITS != 4) return vector * LANES + lane;
    if (LANES == 16) return start + 8 * lane + own;
    if (ARE_BFLOAT16S) return sixteen + 2 * (own / 4 * 8 + lane % 4 * 2 + own % 2) + own / 2 % 2;
    return sixteen + 2 * (own / 2 * 4 + lane % 4) + own % 2;
}

// The first or second HALF of each 16 bytes of a and b, item by item in turn.
template <typename T, int HALF> inline Bytes interleave(Bytes a, Bytes b) {
    return (Bytes)shuffled((Vector<T>)a, (Vector<T>)b, [](int i) {
        constexpr int EACH = 16 / sizeof(T), COUNT = VECTOR_BYTES / sizeof(T);
        return i / EACH * EACH + HALF * EACH / 2 + i % EACH / 2 + i % 2 * COUNT;
    });
}

// The eight vectors of a step share most of this work, which the compiler does once.
template <int OWN> inline Sums decode_nibbles(const u8* codes) {
    auto plane = [&](int byte) {
        Bytes table = table_of([=](float value) { return bits_of(value) >> 8 * byte; });
        return look_up(table, nibbles(codes, ARE_BFLOAT16S ? OWN / 2 % 2 : OWN % 2));
    };
    if constexpr (LANES == 16) {
        return look_up(read<Sums>(VALUES), read<Ints>(codes) >> 4 * OWN);
    } else if constexpr (ARE_BFLOAT16S) {
        auto pairs = (Vector<u32>)interleave<u8, OWN / 4>(plane(2), plane(3));
        return (Sums)(OWN % 2 ? pairs & 0xFFFF0000 : pairs << 16);
    } else {
        return (Sums)interleave<u16, OWN / 2 % 2>(interleave<u8, OWN / 4>(plane(0), plane(1)),
                                                  interleave<u8, OWN / 4>(plane(2), plane(3)));
    }
}

// Whether its fields can move into a float16, and any code beyond the largest is a NaN there.
constexpr int SIGN_BIT = BITS - 1, SPARE_BITS = max(5 - EXPONENT_BITS, 0);
constexpr bool FITS_FLOAT16 =
    KIND == FLOAT && (EXPONENT_BITS < 5 ? LARGEST_CODE + 2 >= 1 << SIGN_BIT && MANTISSA_BITS > 0
                                        : EXPONENT_BITS == 5 && LARGEST_CODE + 1 == 31 << MANTISSA_BITS);

template <int VECTOR> inline Sums decode(const u8* codes) {
    if constexpr (BITS == 4) {
        return decode_nibbles<VECTOR % 8>(codes + VECTOR / 8 * VECTOR_BYTES);
    } else if constexpr (KIND == INTEGER) {
        Ints whole = widen_bytes<int>(codes + VECTOR * LANES);
        if (BITS < 8) whole = (Ints)((Vector<u32>)whole << (32 - BITS)) >> (32 - BITS);
        return __builtin_convertvector(whole, Sums) * Integers::STEP;
    } else if constexpr (FITS_FLOAT16) {
        constexpr short MAGNITUDE = 0x7FFF >> SPARE_BITS, KEPT = MAGNITUDE - 0x8000;
        constexpr short LARGEST_HALF = short(LARGEST_CODE << (10 - MANTISSA_BITS));
        Shorts both = widen_bytes<short>(codes + VECTOR / 2 * 2 * LANES);
        both = BITS == 8 ? (Shorts)((Vector<u16>)both << (8 - SPARE_BITS))
                         : (Shorts)((Vector<u16>)both << (16 - BITS)) >> SPARE_BITS;
        Shorts magnitudes = both & MAGNITUDE;
        both &= KEPT;
        if (SPARE_BITS && LARGEST_CODE + 1 < 1 << SIGN_BIT)
            both |= magnitudes > LARGEST_HALF;
        auto halves = read<Vector<short, LANES>>((short*)&both + VECTOR % 2 * LANES);
        constexpr float REBIAS = two_to(15 - Floats::BIAS);
        return widen_halves(halves) * REBIAS;
    } else {
        Sums values;
        for (int lane = 0; lane < LANES; lane++) values[lane] = VALUES[codes[VECTOR * LANES + lane]];
        return values;
    }
}

// Whether a vector's lanes lie in other spans than those of the one before it.
constexpr bool starts_spans(int vector) {
    bool starts = vector % VECTORS == 0;
    for (int lane = 0; lane < LANES && !starts; lane++)
        starts = place(vector, lane) / SPAN != place(vector - 1, lane) / SPAN;
    return starts;
}

template <int TOKENS>
inline void add_turn(Sums (&totals)[TOKENS], const u8* codes, const float* steps, const u8* tokens,
                     i64 token_bytes) {
    // Each sum waits for the last, so few tokens take several in turn.
    constexpr int CHAINS = SPAN < STEP ? 1 : 4 / TOKENS;
    constexpr Sums NOTHING = -Sums{};  // Adding to -0 costs no instruction.
    Sums sums[TOKENS][CHAINS], weights;
    unrolled<VECTORS * TOKENS>([&](auto number) {
        constexpr int VECTOR = number / TOKENS, TOKEN = number % TOKENS;
        Sums* own = sums[TOKEN];
        if constexpr (TOKEN == 0) weights = decode<VECTOR>(codes);
        if constexpr (starts_spans(VECTOR))
            for (int i = 0; i < CHAINS; i++) own[i] = NOTHING;
        own[VECTOR % CHAINS] += weights * ((const Sums*)(tokens + TOKEN * token_bytes))[VECTOR];
        if constexpr (starts_spans(VECTOR + 1)) {
            for (int i = 1; i < CHAINS; i++) own[0] += own[i];
            totals[TOKEN] += own[0] * steps_at<place, VECTOR>(steps);
        }
    });
}

EXPORT FLAT void arrange(const void* values, const float*, u8* token, i64 length) {
    for (i64 start = 0; start < length; start += STEP) {
        const float* __restrict from = (const float*)values + start;
        float* __restrict to = (float*)token + start;
        unrolled<STEP>([&](auto i) { to[i] = from[place(i / LANES, i % LANES)]; });
    }
}
"""

INTEGERS = r"""
static_assert(BITS == 4, "only narrow weights leave room for sums in 16 bits");
// A weight times WHOLE is an integer below 16 in magnitude, so with BIAS it is a small unsigned one.
constexpr int BIAS = 16, PARTS = TURN / VECTOR_BYTES;

// A turn of one token: its even and its odd values for each vector of codes, what the bias adds
// to each lane, negated, and each lane's step.
struct Token {
    Bytes parts[PARTS];
    ByteProducts start;
    Sums steps;
};
constexpr int TOKEN_BYTES = sizeof(Token);

constexpr int place(int, int lane) { return 8 * lane; }

template <int TOKENS>
inline void add_turn(Sums (&totals)[TOKENS], const u8* codes, const float* steps, const u8* tokens,
                     i64 token_bytes) {
    Bytes table = table_of([](float value) { return int(value * WHOLE) + BIAS; }), weights[PARTS];
    unrolled<PARTS>([&](auto i) {
        weights[i] = look_up(table, nibbles(codes + i / 2 * VECTOR_BYTES, i % 2));
    });
    Sums own_steps = steps_at<place, 0>(steps);
    unrolled<TOKENS>([&](auto number) {
        const Token& token = *(const Token*)(tokens + number * token_bytes);
        ByteProducts sums = token.start;
        unrolled<PARTS>([&](auto i) { sums.add(weights[i], token.parts[i]); });
        totals[number] += __builtin_convertvector(sums.total(), Sums) * (own_steps * token.steps);
    });
}

EXPORT FLAT void arrange(const void* codes, const float* steps, u8* tokens, i64 length) {
    for (i64 turn = 0; turn < length / TURN; turn++) {
        Token& token = ((Token*)tokens)[turn];
        token.start.state = Ints{};
        unrolled<PARTS>([&](auto i) {
            const Bytes* both = (const Bytes*)codes + turn * PARTS + i / 2 * 2;
            constexpr int ODD = i % 2;
            token.parts[i] = shuffled(both[0], both[1], [](int byte) { return 2 * byte + ODD; });
            token.start.add(Bytes{} + BIAS, token.parts[i]);
        });
        token.start.negate();
        token.steps = steps_at<place, 0>(steps + turn * (TURN / SPAN)) * (1 / WHOLE);
    }
}
"""

DOT = r"""
EXPORT FLAT void dot(const Band& band) {
    i64 first = 0, turns = band.length / TURN, token_bytes = band.token_bytes, ahead = band.ahead;
    unrolled<3>([&](auto power) {
        constexpr int TOKENS = 4 >> power;
        for (; first + TOKENS <= band.token_count; first += TOKENS) {
            const float* steps = band.steps;
            for (i64 row = 0; row < band.rows; row++) {
                Sums totals[TOKENS] = {};
                const u8* codes = band.codes + row * band.row_bytes;
                const u8* tokens = band.tokens + first * token_bytes;
                for (i64 turn = 0; turn < turns; turn++) {
                    for (int byte = 0; byte < TURN_BYTES; byte += 64)
                        __builtin_prefetch(codes + byte + ahead);
                    add_turn(totals, codes, steps, tokens, token_bytes);
                    codes += TURN_BYTES, steps += TURN / SPAN, tokens += TOKEN_BYTES;
                }
                unrolled<TOKENS>([&](auto token) {
                    float& sum = band.sums[(first + token) * band.sums_pitch + row];
                    sum += sum_of_lanes(totals[token]);
                });
            }
        }
    });
}
"""
