"""A few tokens by rows of packed weights, which are decoded in registers.

Decoding leaves values in whatever lanes are cheapest, and `arrange` puts a token in the same order.
Codes of four bits are read as stored, and all others from a byte each.
"""

TOOLS = r"""
// One turn of a loop takes whole vectors of codes, and whole spans.
constexpr int STEP = 8 * LANES, TURN = max(SPAN, STEP), TURN_BYTES = BITS == 4 ? TURN / 2 : TURN;
using Sums = Vector<float>;

// The low (0) or high (1) four bits of each byte.
inline Bytes nibbles(Bytes codes, int half) { return (Bytes)((Vector<u16>)codes >> 4 * half) & 15; }

// For `look_up`: the 16 bytes that `entry` gives.
struct alignas(VECTOR_BYTES) Table {
    u8 bytes[VECTOR_BYTES] = {};

    template <typename F> constexpr Table(F entry) {
        for (int i = 0; i < VECTOR_BYTES && BITS == 4; i++) bytes[i] = entry(i % 16);
    }
    Bytes operator[](Bytes codes) const { return look_up(read<Bytes>(bytes), codes); }
};

// The codes of a turn of one row, and the scales of its spans.
struct Turn {
    const u8* codes;
    const float *steps, *offsets;

    static Turn first_of(const Band& band, i64 row) {
        i64 skipped = row * (band.length / SPAN);
        return {band.codes + row * band.row_bytes, band.steps + skipped, band.offsets + skipped};
    }
    Turn operator+(i64 turns) const {
        i64 spans = turns * (TURN / SPAN);
        return {codes + turns * TURN_BYTES, steps + spans, offsets + spans};
    }
    void fetch(i64 ahead) const {
        for (int byte = 0; byte < TURN_BYTES; byte += 64) __builtin_prefetch(codes + ahead + byte);
    }
};

// Which of a turn's values a lane holds.
using Place = int (*)(int vector, int lane);

// Each lane's step, out of a turn's.
template <Place place, int VECTOR> inline Sums steps_at(const float* steps) {
    if constexpr (place(VECTOR, 0) / SPAN == place(VECTOR, LANES - 1) / SPAN)
        return steps[place(VECTOR, 0) / SPAN] - Sums{};
    Sums all = read<Sums>(steps);
    return shuffled(all, all, [](int lane) { return place(VECTOR, lane) / SPAN; });
}
"""

LOOP = r"""
// The band is read as STREAMS parts at once, a row of each. Memory serves distant streams faster
// than one, and their sums do not wait for each other.
template <int TOKENS, int STREAMS> APART void dot_rows(const Band& band, i64 first) {
    constexpr int CELLS = STREAMS * TOKENS;
    i64 turns = band.length / TURN, token_bytes = band.token_bytes, ahead = band.ahead;
    i64 height = ceil_div(band.rows, STREAMS);
    for (i64 top = 0; top < height; top += LANES) {
        Sums each[CELLS][LANES] = {};  // The lanes of so many rows are added up together.
        for (i64 row = top; row < min(top + LANES, height); row++) {
            Turn starts[STREAMS], own[STREAMS];
            for (int i = 0; i < STREAMS; i++)
                starts[i] = Turn::first_of(band, min(i * height + row, band.rows - 1));
            band.later_scales.fetch(row * STREAMS, STREAMS);
            Sums totals[CELLS] = {};
            const u8* tokens = band.tokens + first * token_bytes;
            for (i64 turn = 0; turn < turns; turn++, tokens += TOKEN_BYTES) {
                unrolled<STREAMS>([&](auto i) { own[i] = starts[i] + turn, own[i].fetch(ahead); });
                add_turns<TOKENS>(totals, own, tokens, token_bytes);
            }
            unrolled<CELLS>([&](auto cell) {
                if (cell < TOKENS || cell / TOKENS * height + row < band.rows)
                    each[cell][row - top] = totals[cell];
            });
        }
        fold<LANES>((float*)each, CELLS * LANES, [](auto a, auto b) { return a + b; });
        for (int cell = 0; cell < CELLS; cell++) {
            float* sums = band.sums + (first + cell % TOKENS) * band.sums_pitch;
            sums += cell / TOKENS * height + top;
            write(sums, read<Sums>(sums) + each[0][cell] * (STREAMS > 1 ? STREAMED_UNIT : 1));
        }
    }
}

// `TURN` says whether a lone token IS_STREAMED, and what its totals then count.
inline void dot_by_turns(const Band& band) {
    if constexpr (IS_STREAMED)
        if (band.token_count == 1) return dot_rows<1, 4>(band, 0);
    i64 first = 0;
    unrolled<3>([&](auto power) {
        constexpr int TOKENS = 4 >> power;
        for (; first + TOKENS <= band.token_count; first += TOKENS)
            dot_rows<TOKENS, 1>(band, first);
    });
}
"""
