"""A few tokens by rows of packed weights, which are decoded in registers.

Decoding leaves values in whatever lanes are cheapest, and `arrange` puts a token in the same order.
Codes of four bits are read as stored, and all others from a byte each.
"""

TOOLS = r"""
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

// Those of a turn's spans.
struct Scales {
    const float *steps, *offsets;

    void advance() { steps += TURN / SPAN, offsets += TURN / SPAN; }
};

// Each lane's step, out of a turn's. `place` says which of its values the lane holds.
template <int (*place)(int, int), int VECTOR> inline Sums steps_at(const float* steps) {
    if constexpr (place(VECTOR, 0) / SPAN == place(VECTOR, LANES - 1) / SPAN)
        return steps[place(VECTOR, 0) / SPAN] - Sums{};
    Sums all = read<Sums>(steps);
    return shuffled(all, all, [](int lane) { return place(VECTOR, lane) / SPAN; });
}
"""

LOOP = r"""
// Up to LANES rows from `top`, whose lanes are then added up together.
template <int TOKENS> inline void dot_rows(const Band& band, i64 top, i64 first) {
    i64 turns = band.length / TURN, token_bytes = band.token_bytes, ahead = band.ahead;
    i64 skipped = top * (band.length / SPAN);
    Scales scales = {band.steps + skipped, band.offsets + skipped};
    Sums each[TOKENS][LANES] = {};
    for (i64 row = 0, rows = min<i64>(band.rows - top, LANES); row < rows; row++) {
        Sums totals[TOKENS] = {};
        const u8* codes = band.codes + (top + row) * band.row_bytes;
        const u8* tokens = band.tokens + first * token_bytes;
        for (i64 turn = 0; turn < turns; turn++) {
            fetch_turn(codes + ahead);
            add_turn(totals, codes, scales, tokens, token_bytes);
            codes += TURN_BYTES, scales.advance(), tokens += TOKEN_BYTES;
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
