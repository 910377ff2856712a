"""A few tokens of a quantized a, which take the place of x in the kernel for a dense one.

Their 8-bit codes are stored, or if CASTS_X are cast from a bfloat16 x as `quantize` would, by every
thread block anew. Codes become float16 pairs, and scales go on the sums. Where b's scales go on
its weights, pairs are bfloat16 instead, which has the range for a token's early factor.
"""

# All that the rules need of it, within the namespace `second`.
STATISTICS = r"""
struct Statistics {
    static constexpr int COUNT = 1;
    float top[COUNT];
};
"""

CODED = r"""
constexpr bool X_IS_BLOCKED = second::GROUP > 0, MEASURES_TOKENS = CASTS_X && !X_IS_BLOCKED;
static_assert(!X_IS_CODED || (INPUT == BFLOAT16 && !ACROSS_ROWS), "x is taken in its own order");
static_assert(!X_IS_BLOCKED || (X_SPAN && second::GROUP % X_SPAN == 0), "a span has one scale");
static_assert(!CASTS_X || !X_IS_BLOCKED || (X_SPAN == second::GROUP && X_SPAN <= 128),
              "the lanes of one warp hold a block");

// Magnitudes order as their bits do, with NaN highest.
template <int COUNT> inline u32 amax_bits(const u16 (&values)[COUNT]) {
    u32 top = 0;
    for (u32 value : values) top = max(top, value << 16 & 0x7FFF0000);
    return top;
}

inline second::Scale scale_for_amax(u32 bits) { return second::scale_for({float_of(bits)}, {}); }

// The workers find each token's amax, while the first stages are on their way.
inline void measure_tokens(u32* amaxes, const Product& product, const Tile& tile) {
    constexpr int AT_ONCE = 8, IN_UNIT = (X_ALIGNMENT + 1) / 2;
    struct alignas(2 * IN_UNIT) Unit {
        u16 values[IN_UNIT];
    };
    u32 units = product.length / IN_UNIT, shares = (units - 1) / (32 * AT_ONCE) + 1;
    for (u32 i = threadIdx.x / 32; units && i < tile.tokens * shares; i += WORKERS / 32) {
        u32 token = i / shares, first = i % shares * (32 * AT_ONCE) + threadIdx.x % 32, top = 0;
        const u16* line = product.operands.array<u16>(X);
        line += (tile.first_token + token) * product.token_stride;
        Unit loaded[AT_ONCE];
        for (int n = 0; n < AT_ONCE; n++)
            loaded[n] = ((const Unit*)line)[min(first + 32 * n, units - 1)];
        for (const Unit& unit : loaded) top = max(top, amax_bits(unit.values));
        top = __reduce_max_sync(ALL_LANES, top);
        if (threadIdx.x % 32 == 0) atomicMax(amaxes + token, top);
    }
}

// A feeder's part in it. Besides its pieces of x, it has one token's scales in some spans.
struct CodedX {
    using Own = XFeed::Own;
    using Scales = Share<X_SCALES / TOKENS + !X_SCALES, TOKENS>;
    static constexpr bool COPIES_SCALES = X < 0 && X_IS_BLOCKED;
    static constexpr int SIZE = second::SCALE_BYTES, LAST = Own::TURNS;

    // Without blocks: those of each piece's token, and at LAST that of the token of its spans.
    float steps[LAST + 1], multipliers[LAST + 1];
    u32 powers[LAST], first_scale;
    const u8* scales_end;  // Of that token's matrix.
    int tokens;  // Of the tile.

    template <typename Visit> void each_token(Visit visit) const {
        int last = tokens - 1;
        Own::each_turn([&](int turn, int line) { visit(turn, min(line + Own::line(), last)); });
        visit(LAST, min(Scales::piece(), last));
    }

    // Before any stage is copied, since loads come back in order.
    void load(const Product& product, const Tile& tile) {
        tokens = tile.tokens;
        if constexpr (X < 0)
            each_token([&](int turn, int token) {
                second::Factor a = product.a();
                int line = tile.first_token + token;
                if (!X_IS_BLOCKED) {
                    steps[turn] = a.line_scale(0, line);
                } else if (turn == LAST) {
                    i64 next = a.extent.lines.divide(line).quotient + 1;
                    first_scale = a.first_scale(line);
                    scales_end = a.scales() + SIZE * a.scale_index(next, 0, 0);
                }
            });
    }

    // Once the first stage is here, and with MEASURES_TOKENS the `amaxes`.
    void start(const u32* amaxes) {
        if constexpr (!X_IS_BLOCKED)
            each_token([&](int turn, int token) {
                if (CASTS_X) {
                    second::Scale scale = scale_for_amax(amaxes[token]);
                    steps[turn] = scale.step, multipliers[turn] = scale.multiplier;
                }
                float early = TokenScale::of(steps[turn]).early;
                if (turn < LAST) powers[turn] = exact_pair(early, early);
            });
    }

    // `visit` is given the place of each of its scales in the stage at `position`, and its source.
    template <typename Visit>
    void each_scale(Stage& stage, const Product& product, int position, Visit visit) const {
        Scales::each_turn([&](int, int span) {
            span += Scales::line();
            u32 own = min(position + span * X_SPAN, (int)product.length - 1);
            u64 index = product.a().scale_at(first_scale, own);
            visit(stage.x_scales(span)[Scales::piece()], product.a().scales() + SIZE * index);
        });
    }

    // The word that holds each, unless it sticks out of the array.
    void copy_scales(Stage& stage, const Product& product, int position) const {
        if constexpr (COPIES_SCALES)
            each_scale(stage, product, position, [&](TokenScale& place, const u8* source) {
                int skip = SIZE < 4 ? (u64)source % 4 : 0;
                const u8* word = source - skip;
                if (SIZE == 4 || (word >= product.a().scales() && word + 4 <= scales_end))
                    copy_part<4, 4>((u8*)&place, word, 4);
                else (u32&)place = second::scale_bits(source, 0) << 8 * skip;
            });
    }

    void write_scales(Stage& stage, const Product& product, int position) const {
        if constexpr (X_SCALES && (COPIES_SCALES || !X_IS_BLOCKED))
            each_scale(stage, product, position, [&](TokenScale& place, const u8* source) {
                float step = steps[LAST];
                if (COPIES_SCALES) {
                    const u8* copied = (u8*)&place + (SIZE < 4 ? (u64)source % 4 : 0);
                    step = second::decode_scale(second::scale_bits(copied, 0));
                }
                place = TokenScale::of(step);
            });
    }

    // The codes of eight values. Where they are part of a block, its scale goes to the stage.
    Words<2> cast(const Words<4>& piece, Stage& stage, int turn) const {
        float multiplier = multipliers[turn], values[8];
        if constexpr (X_IS_BLOCKED) {
            constexpr int LANES = second::GROUP / 8;
            u32 team = (1u << LANES) - 1 << threadIdx.x % 32 / LANES * LANES;
            u32 top = amax_bits((const u16(&)[8])piece);
            for (int distance = 1; distance < LANES; distance *= 2)
                top = max(top, __shfl_xor_sync(team, top, distance));
            second::Scale scale = scale_for_amax(top);
            int line = turn * Own::APART + Own::line();
            if (Own::piece() % LANES == 0)
                stage.x_scales(Own::piece() / LANES)[line] = TokenScale::of(scale.step);
            multiplier = scale.multiplier;
        }
        for (int i = 0; i < 8; i++)
            values[i] = widen<BFLOAT16>(piece.words[i / 2], i % 2) * multiplier;
        return {second::Element::encode<false>(values, nullptr, 0),
                second::Element::encode<false>(values + 4, nullptr, 0)};
    }

    // The four pairs of a piece. With `flips`, pairs i and i ^ 1 change places.
    Words<4> pairs_of(const Words<4>& piece, bool flips, Stage& stage, int turn) const {
        Words<2> codes = {piece.words[0], piece.words[1]};
        if constexpr (CASTS_X) codes = cast(piece, stage, turn);
        Words<4> pairs;
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            auto bytes = [](int pair) { return member(pair, 0) | member(pair, 1) << 4; };
            u32 lower = bytes(i & 2), upper = bytes(i | 1);
            u32 four = __byte_perm(codes.words[0], codes.words[1],
                                   flips ? upper | lower << 8 : lower | upper << 8);
            u32 pair = pair_of_bytes<second::Factor>(four, i % 2);
            pairs.words[i] = IS_HALF ? pair : fma_pairs<OPERAND>(pair, powers[turn]);
        }
        return pairs;
    }
};
"""
