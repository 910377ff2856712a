"""A few tokens by rows of packed weights, which are decoded in registers.

Decoding leaves values in whatever lanes are cheapest, and `arrange` puts a token in the same order.
Codes of four bits are read as stored, and all others from a byte each.
"""

TURN = r"""
// One turn of a loop takes whole vectors of codes, and whole spans.
constexpr int STEP = 8 * LANES, TURN = max(SPAN, STEP), TURN_BYTES = BITS == 4 ? TURN / 2 : TURN;
using Sums = Vector<float>;

inline void fetch_turn(const u8* codes) {
    for (int byte = 0; byte < TURN_BYTES; byte += 64) __builtin_prefetch(codes + byte);
}

// The low (0) or high (1) four bits of each byte.
inline Bytes nibbles(const u8* codes, int half) {
    return (Bytes)(read<Vector<u16>>(codes) >> 4 * half) & 15;
}

// For `look_up`: the byte that `entry` gives for each of 16 codes.
struct alignas(VECTOR_BYTES) Table {
    u8 bytes[VECTOR_BYTES] = {};

    template <typename F> constexpr Table(F entry) {
        for (int i = 0; i < VECTOR_BYTES && BITS == 4; i++) bytes[i] = entry(i % 16);
    }
    Bytes operator[](Bytes codes) const { return look_up(read<Bytes>(bytes), codes); }
};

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

// One byte of each code's float32.
template <int BYTE> constexpr Table PLANE = [](int code) { return PLANES[16 * BYTE + code]; };

// The eight vectors of a step share most of this work, which the compiler does once.
template <int OWN> inline Sums decode_nibbles(const u8* codes) {
    Bytes own = nibbles(codes, ARE_BFLOAT16S ? OWN / 2 % 2 : OWN % 2);
    if constexpr (LANES == 16) {
        return look_up(read<Sums>(VALUES), read<Ints>(codes) >> 4 * OWN);
    } else if constexpr (ARE_BFLOAT16S) {
        auto pairs = (Vector<u32>)interleave<u8, OWN / 4>(PLANE<2>[own], PLANE<3>[own]);
        return (Sums)(OWN % 2 ? pairs & opaque(Vector<u32>{} + 0xFFFF0000) : pairs << 16);
    } else {
        return (Sums)interleave<u16, OWN / 2 % 2>(interleave<u8, OWN / 4>(PLANE<0>[own], PLANE<1>[own]),
                                                  interleave<u8, OWN / 4>(PLANE<2>[own], PLANE<3>[own]));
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
    Sums sums[TOKENS][CHAINS], weights;
    unrolled<VECTORS * TOKENS>([&](auto number) {
        constexpr int VECTOR = number / TOKENS, TOKEN = number % TOKENS;
        Sums* own = sums[TOKEN];
        if constexpr (TOKEN == 0) weights = decode<VECTOR>(codes);
        if constexpr (starts_spans(VECTOR))
            for (int i = 0; i < CHAINS; i++) own[i] = -Sums{};  // Adding to -0 is free.
        own[VECTOR % CHAINS] += weights * ((const Sums*)(tokens + TOKEN * token_bytes))[VECTOR];
        if constexpr (starts_spans(VECTOR + 1)) {
            for (int half = CHAINS / 2; half; half /= 2)
                for (int i = 0; i < half; i++) own[i] += own[i + half];
            totals[TOKEN] += own[0] * steps_at<place, VECTOR>(steps);
        }
    });
}

EXPORT void arrange(const void* values, const float*, const Band& band, i64 token) {
    const float* __restrict from = (const float*)values;
    float* __restrict to = (float*)(band.tokens + token * band.token_bytes);
    for (i64 left = band.length; left > 0; left -= STEP, from += STEP, to += STEP) {
        _Pragma("GCC unroll 128") for (int i = 0; i < STEP; i++)
            to[i] = from[place(i / LANES, i % LANES)];
    }
}

// The band's values, in the order of an arranged token, for many tokens to share.
EXPORT void fill_panel(const Band& band) {
    Sums* target = (Sums*)band.panel;
    const float *steps = band.steps, *offsets = band.offsets;
    for (i64 row = 0, turns = band.length / TURN, ahead = band.ahead; row < band.rows; row++) {
        const u8* codes = band.codes + row * band.row_bytes;
        for (i64 turn = 0; turn < turns; turn++) {
            fetch_turn(codes + ahead);
            Sums values[VECTORS];
            unrolled<VECTORS>([&](auto i) {
                values[i] = decode<i>(codes) * steps_at<place, i>(steps);
                if (HAS_OFFSET) values[i] += steps_at<place, i>(offsets);
            });
            unrolled<VECTORS>([&](auto i) { *target++ = values[i]; });
            codes += TURN_BYTES, steps += TURN / SPAN, offsets += TURN / SPAN;
        }
    }
}
"""

INTEGERS = r"""
static_assert(BITS == 4, "only narrow weights leave room for sums in 16 bits");
// A weight times WHOLE is an integer below 16 in magnitude, so with BIAS it is a small unsigned one.
constexpr int BIAS = 16, PARTS = TURN / VECTOR_BYTES;
constexpr Table BIASED = [](int code) { return VALUES[code] * WHOLE + BIAS; };
static_assert(PARTS <= ByteProducts::MOST_ADDS, "a turn's sums could wrap around");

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
    Bytes weights[PARTS];
    unrolled<PARTS>([&](auto i) {
        weights[i] = BIASED[nibbles(codes + i / 2 * VECTOR_BYTES, i % 2)];
    });
    Sums own_steps = steps_at<place, 0>(steps);
    unrolled<TOKENS>([&](auto number) {
        const Token& token = *(const Token*)(tokens + number * token_bytes);
        ByteProducts sums = token.start;
        unrolled<PARTS>([&](auto i) { sums.add(weights[i], token.parts[i]); });
        totals[number] += __builtin_convertvector(sums.total(), Sums) * (own_steps * token.steps);
    });
}

inline void arrange_turns(const u8* codes, const float* steps, u8* tokens, i64 length) {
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
// Up to LANES rows from `top`, whose lanes are then added up together.
template <int TOKENS> inline void dot_rows(const Band& band, i64 top, i64 first) {
    i64 turns = band.length / TURN, token_bytes = band.token_bytes, ahead = band.ahead;
    const float* steps = band.steps + top * (band.length / SPAN);
    Sums each[TOKENS][LANES] = {};
    for (i64 row = 0, rows = min<i64>(band.rows - top, LANES); row < rows; row++) {
        Sums totals[TOKENS] = {};
        const u8* codes = band.codes + (top + row) * band.row_bytes;
        const u8* tokens = band.tokens + first * token_bytes;
        for (i64 turn = 0; turn < turns; turn++) {
            fetch_turn(codes + ahead);
            add_turn(totals, codes, steps, tokens, token_bytes);
            codes += TURN_BYTES, steps += TURN / SPAN, tokens += TOKEN_BYTES;
        }
        for (int token = 0; token < TOKENS; token++) each[token][row] = totals[token];
    }
    for (int lanes = LANES; lanes > 1; lanes /= 2)
        halve((float*)each, TOKENS * LANES * lanes, [](auto a, auto b) { return a + b; });
    for (int token = 0; token < TOKENS; token++) {
        float* sums = band.sums + (first + token) * band.sums_pitch + top;
        write(sums, read<Sums>(sums) + each[0][token]);
    }
}

inline void dot_by_turns(const Band& band) {
    i64 first = 0;
    unrolled<3>([&](auto power) {
        constexpr int TOKENS = 4 >> power;
        for (; first + TOKENS <= band.token_count; first += TOKENS)
            for (i64 top = 0; top < band.rows; top += LANES) dot_rows<TOKENS>(band, top, first);
    });
}
"""

FLOAT_DOT = r"""
EXPORT void dot(const Band& band) { dot_by_turns(band); }
"""

INTEGER_DOT = r"""
// With more tokens, each has a lane. Four weights at a time are then copied to all lanes, and the
// sums of a run need no adding across lanes.
constexpr int RUN = min(SPAN, 4 * ByteProducts::MOST_ADDS), HEIGHT = REGISTERS / 4;
inline bool is_in_lanes(const Band& band) { return band.token_count > max(LANES / 2, 4); }

// A run of LANES tokens: for each 8 values, the even ones and the odd ones.
struct Run {
    Bytes fours[RUN / 4];
    ByteProducts start;
    Sums steps;
};

EXPORT void arrange(const void* codes, const float* steps, const Band& band, i64 token) {
    const u8* from = (const u8*)codes;
    if (!is_in_lanes(band))
        return arrange_turns(from, steps, band.tokens + token * band.token_bytes, band.length);
    i64 lane = token % LANES, count = band.length / RUN;
    Run* runs = (Run*)band.tokens + token / LANES * count;
    for (i64 number = 0; number < count; number++, from += RUN) {
        Run& run = runs[number];
        if (lane == 0) __builtin_memset(&run, 0, sizeof run);
        for (int i = 0; i < RUN / 8; i++) {
            auto eight = read<Vector<u8, 8>>(from + 8 * i);
            auto both = (Vector<u32, 2>)shuffled(eight, eight, [](int k) { return k % 4 * 2 + k / 4; });
            ((u32*)&run.fours[2 * i])[lane] = both[0], ((u32*)&run.fours[2 * i + 1])[lane] = both[1];
        }
        ((float*)&run.steps)[lane] = steps[number * RUN / SPAN] * (1 / WHOLE);
        if (lane < LANES - 1 && token < band.token_count - 1) continue;
        for (Bytes four : run.fours) run.start.add(Bytes{} + BIAS, four);
        run.start.negate();
    }
}

// HEIGHT rows from `top`, which the panel has, by STRIPS vectors of tokens from `first`.
template <int STRIPS> APART void multiply_tile(const Band& band, i64 top, i64 first) {
    i64 count = band.length / RUN, spans = band.length / SPAN;
    const Run* runs = (const Run*)band.tokens + first / LANES * count;
    const float* steps = band.steps + top * spans;
    i64 last = min<i64>(band.rows - top, HEIGHT) - 1;
    Sums totals[HEIGHT][STRIPS] = {};
    for (i64 number = 0; number < count; number++, runs++) {
        u64 start = number * RUN / 2;
        const u8* weights = (const u8*)band.panel + start / VECTOR_BYTES * VECTOR_BYTES * 2 * HEIGHT;
        weights += start % VECTOR_BYTES;
        ByteProducts sums[HEIGHT][STRIPS];
        unrolled<HEIGHT * STRIPS>([&](auto i) { sums[i / STRIPS][i % STRIPS] = runs[i % STRIPS * count].start; });
        _Pragma("GCC unroll 1") for (int eight = 0; eight < RUN / 8; eight++) {
            const u8* own = weights + eight * 4 / VECTOR_BYTES * VECTOR_BYTES * 2 * HEIGHT + eight * 4 % VECTOR_BYTES;
            unrolled<2 * HEIGHT * STRIPS>([&](auto i) {
                constexpr int ODD = i / STRIPS / HEIGHT, ROW = i / STRIPS % HEIGHT, STRIP = i % STRIPS;
                Ints four = read<int>(own + (2 * ROW + ODD) * VECTOR_BYTES) + Ints{};
                sums[ROW][STRIP].add((Bytes)four, runs[STRIP * count].fours[2 * eight + ODD]);
            });
        }
        unrolled<HEIGHT * STRIPS>([&](auto i) {
            constexpr int ROW = i / STRIPS, STRIP = i % STRIPS;
            float step = steps[min<i64>(ROW, last) * spans + (u64)number * RUN / SPAN];
            Sums sum = __builtin_convertvector(sums[ROW][STRIP].total(), Sums);
            totals[ROW][STRIP] += sum * (step * runs[STRIP * count].steps);
        });
    }
    for (i64 token = 0; token < min<i64>(band.token_count - first, STRIPS * LANES); token++)
        for (i64 row = 0; row <= last; row++)
            band.sums[(first + token) * band.sums_pitch + top + row] += ((float*)totals[row])[token];
}

EXPORT void dot(const Band& band) {
    if (!is_in_lanes(band)) return dot_by_turns(band);
    for (i64 top = 0; top < band.rows; top += HEIGHT) {
        for (i64 row = 0; row < HEIGHT; row++) {
            const u8* codes = band.codes + min(top + row, band.rows - 1) * band.row_bytes;
            Bytes* target = (Bytes*)band.panel + 2 * row;
            for (i64 byte = 0, end = band.length / 2; byte < end; byte += VECTOR_BYTES) {
                __builtin_prefetch(codes + byte + HEIGHT * band.row_bytes);
                target[0] = BIASED[nibbles(codes + byte, 0)], target[1] = BIASED[nibbles(codes + byte, 1)];
                target += 2 * HEIGHT;
            }
        }
        for (i64 first = 0; first < band.token_count; first += 2 * LANES)
            (band.token_count - first > LANES ? multiply_tile<2> : multiply_tile<1>)(band, top, first);
    }
}
"""
