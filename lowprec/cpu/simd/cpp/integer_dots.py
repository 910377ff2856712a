"""int8 tokens by 4-bit weights that are whole numbers, summed exactly until they are scaled."""

TURN = r"""
static_assert(BITS == 4, "only narrow weights leave room for sums in 16 bits");
// A weight times WHOLE is an integer below 16 in magnitude, and adding BIAS makes it unsigned.
// In two's complement, that only flips the sign.
constexpr int BIAS = KIND == INTEGER ? 8 : 16, PARTS = TURN / VECTOR_BYTES;
constexpr Table BIASED = [](int code) { return VALUES[code] * WHOLE + BIAS; };
static_assert(PARTS <= ByteProducts::MOST_ADDS, "a turn's sums could wrap around");

inline Bytes biased(Bytes codes, int half) {
    return KIND == INTEGER ? nibbles(codes ^ 0x88, half) : BIASED[nibbles(codes, half)];
}

// A turn of one token: its even and its odd values for each vector of codes, what the bias adds
// to each lane, negated, and each lane's step.
struct Token {
    Bytes parts[PARTS];
    ByteProducts start;
    Sums steps;
};
constexpr int TOKEN_BYTES = sizeof(Token);

constexpr int place(int, int lane) { return 8 * lane; }

constexpr bool IS_STREAMED = LANES == 8;
constexpr float STREAMED_UNIT = 1;

template <int TOKENS, int STREAMS>
inline void add_turns(Sums* totals, const Turn (&turns)[STREAMS], const u8* tokens,
                      i64 token_bytes) {
    Bytes codes[STREAMS], weights[STREAMS][PARTS];
    unrolled<TOKENS>([&](auto number) {
        const Token& token = *(const Token*)(tokens + number * token_bytes);
        ByteProducts sums[STREAMS];
        Bytes part;
        for (ByteProducts& own : sums) own = token.start;
        unrolled<PARTS * STREAMS>([&](auto i) {
            constexpr int PART = i / STREAMS, STREAM = i % STREAMS;
            if (number == 0 && PART % 2 == 0)
                codes[STREAM] = read<Bytes>(turns[STREAM].codes + PART / 2 * VECTOR_BYTES);
            if (number == 0) weights[STREAM][PART] = biased(codes[STREAM], PART % 2);
            if (STREAM == 0) part = token.parts[PART];
            sums[STREAM].add(weights[STREAM][PART], part);
            if (STREAMS > 1) keep_in_order(sums[STREAM].state);  // Streams fill each other's waits.
        });
        unrolled<STREAMS>([&](auto i) {
            Sums steps = steps_at<place, 0>(turns[i].steps) * token.steps;
            totals[i * TOKENS + number] += __builtin_convertvector(sums[i].total(), Sums) * steps;
        });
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
// With more tokens, each has a lane. Four weights at a time are then copied to all lanes, and the
// sums of a run need no adding across lanes.
constexpr int RUN = min(SPAN, 4 * ByteProducts::MOST_ADDS), HEIGHT = REGISTERS / 4;
inline bool is_in_lanes(const Band& band) { return band.token_count > max(LANES / 2, 4); }

// The next panel's codes are fetched while this one is filled. AVX-512 fills one so quickly that it
// would wait for memory there, so it fetches while it multiplies.
constexpr bool TILES_FETCH = LANES == 16;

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
            eight = shuffled(eight, eight, [](int byte) { return byte % 4 * 2 + byte / 4; });
            for (int odd = 0; odd < 2; odd++)
                ((u32*)&run.fours[2 * i + odd])[lane] = ((Vector<u32, 2>)eight)[odd];
        }
        ((float*)&run.steps)[lane] = steps[number * RUN / SPAN] * (1 / WHOLE);
        if (lane < LANES - 1 && token < band.token_count - 1) continue;
        for (Bytes four : run.fours) run.start.add(Bytes{} + BIAS, four);
        run.start.negate();
    }
}

// The panel has HEIGHT rows: for each vector of their codes, each row's even and odd weights.
inline u8* in_panel(const Band& band, u64 byte) {
    return (u8*)band.panel + byte / VECTOR_BYTES * VECTOR_BYTES * 2 * HEIGHT + byte % VECTOR_BYTES;
}

// The panel's rows, which start at `top`, by STRIPS vectors of tokens from `first`.
template <int STRIPS> APART void multiply_tile(const Band& band, i64 top, i64 first) {
    constexpr int CELLS = HEIGHT * STRIPS;
    i64 count = band.length / RUN, spans = band.length / SPAN;
    i64 last = min<i64>(band.rows - top, HEIGHT) - 1;
    const Run* runs = (const Run*)band.tokens + first / LANES * count;
    const float* steps = band.steps + top * spans;
    const u8* later = band.codes + (top + HEIGHT) * band.row_bytes;
    Sums totals[CELLS] = {};
    for (u64 number = 0; number < count; number++, runs++) {
        for (int row = 0; TILES_FETCH && first == 0 && row < HEIGHT; row++)
            __builtin_prefetch(later + row * band.row_bytes + number * RUN / 2, 0, 2);
        ByteProducts sums[CELLS];
        unrolled<CELLS>([&](auto cell) { sums[cell] = runs[cell % STRIPS * count].start; });
        UNROLL(1) for (int eight = 0; eight < RUN / 8; eight++) {
            const u8* weights = in_panel(band, number * RUN / 2 + 4 * eight);
            unrolled<2 * CELLS>([&](auto i) {
                constexpr int ODD = i / CELLS, CELL = i % CELLS, ROW = CELL / STRIPS;
                Ints four = read<int>(weights + (2 * ROW + ODD) * VECTOR_BYTES) + Ints{};
                sums[CELL].add((Bytes)four, runs[CELL % STRIPS * count].fours[2 * eight + ODD]);
            });
        }
        unrolled<CELLS>([&](auto cell) {
            float step = steps[min<i64>(cell / STRIPS, last) * spans + number * RUN / SPAN];
            Sums sum = __builtin_convertvector(sums[cell].total(), Sums);
            totals[cell] += sum * (step * runs[cell % STRIPS * count].steps);
        });
    }
    for (i64 token = 0; token < min<i64>(band.token_count - first, STRIPS * LANES); token++) {
        float* own = band.sums + (first + token) * band.sums_pitch + top;
        for (i64 row = 0; row <= last; row++) own[row] += ((float*)&totals[row * STRIPS])[token];
    }
}

EXPORT void dot(const Band& band) {
    if (!is_in_lanes(band)) return dot_by_turns(band);
    for (i64 top = 0; top < band.rows; top += HEIGHT) {
        for (i64 row = 0; row < HEIGHT; row++) {
            const u8* codes = band.codes + min(top + row, band.rows - 1) * band.row_bytes;
            const u8 *end = codes + band.length / 2, *later = codes + HEIGHT * band.row_bytes;
            for (Bytes* target = (Bytes*)band.panel + 2 * row; codes < end; target += 2 * HEIGHT) {
                if (!TILES_FETCH) __builtin_prefetch(later);
                Bytes both = read<Bytes>(codes);
                target[0] = biased(both, 0), target[1] = biased(both, 1);
                codes += VECTOR_BYTES, later += VECTOR_BYTES;
            }
        }
        for (i64 first = 0; first < band.token_count; first += 2 * LANES) {
            if (band.token_count - first > LANES) multiply_tile<2>(band, top, first);
            else multiply_tile<1>(band, top, first);
        }
    }
}
"""
