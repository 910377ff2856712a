"""What a launch is told, and how a thread block finds its expert, tokens and rows."""

TILE = r"""
template <bool IS_DOUBLE> struct Real {
    using Type = float;
};
template <> struct Real<true> {
    using Type = double;
};
using Sum = Real<INPUT == FLOAT64>::Type;

template <Dtype TYPE> inline Sum read_value(const void* array, i64 index) {
    if constexpr (TYPE == FLOAT64) return ((const double*)array)[index];
    else if constexpr (TYPE == FLOAT32) return ((const float*)array)[index];
    else return widen<TYPE>(((const u16*)array)[index], 0);
}

inline void write_value(void* array, i64 index, Sum value) {
    if constexpr (OUTPUT == FLOAT64) ((double*)array)[index] = value;
    else if constexpr (OUTPUT == FLOAT32) ((float*)array)[index] = value;
    else ((u16*)array)[index] = round_to<OUTPUT>(value);
}

// A line is a stored row of codes: one of `rows`, unless the blocks run across them.
struct Product {
    Operands operands;
    Divisor row_tiles, lines_per_tensor;
    i64 tokens, rows, length, experts;
    i64 token_stride, bias_stride;  // The second is from expert to expert.
    i64 lines, line_bytes, groups, padded_lines, padded_groups;  // Of one expert.

    const u8* codes(i64 expert, i64 line) const {
        return operands.array<u8>(STRAIGHT_DATA) + (expert * lines + line) * line_bytes;
    }

    i64 scale_index(i64 expert, u64 line, i64 group) const {
        return scale_position(ORDER, padded_lines, padded_groups, expert, line / SCALE_HEIGHT,
                              group);
    }

    // The part of a step that is the same all along a line.
    float line_scale(i64 expert, i64 line) const {
        constexpr int SLOT = HAS_GLOBAL_SCALE ? STRAIGHT_GLOBAL_SCALE : STRAIGHT_SCALE;
        const float* scales = operands.array<float>(SLOT);
        if (PER_TENSOR || HAS_GLOBAL_SCALE)
            return scales[lines_per_tensor.divide(expert * lines + line).quotient];
        return GROUP ? 1 : decode_scale(scale_bits(scales, scale_index(expert, line, 0)));
    }

    Sum bias(i64 expert, i64 row) const {
        if (BIAS < 0) return 0;
        return read_value<BIAS_DTYPE>(operands.array<u8>(BIAS), expert * bias_stride + row);
    }

    // Tokens past the last end belong to one more expert, who has no weights.
    int end_of(i64 expert) const {
        if (expert >= experts) return tokens;
        i64 end = OFFSETS_DTYPE == INT64 ? operands.array<i64>(OFFSETS)[expert]
                                         : operands.array<int>(OFFSETS)[expert];
        return max(min(end, tokens), 0ll);
    }
};
static_assert(sizeof(Product) == ARGUMENT_BYTES, "Python packs another Product");

// Each lane's value, merged with those of the lanes before it.
template <typename Merge> inline int scan_warp(int value, Merge merge) {
    for (int distance = 1; distance < 32; distance *= 2) {
        int before = __shfl_up_sync(ALL_LANES, value, distance);
        if (threadIdx.x % 32 >= distance) value = merge(value, before);
    }
    return value;
}

// A thread block's part of the product. Every lane of a warp must construct it.
struct Tile {
    i64 first_token, first_row;
    int tokens, rows, expert = 0;
    bool has_weights = true;

    Tile(const Product& product, u32 number) {
        auto [turn, row_tile] = product.row_tiles.divide(number);
        first_row = row_tile * ROWS, rows = min(product.rows - first_row, (i64)ROWS);
        first_token = turn * TOKENS, tokens = min(product.tokens - first_token, (i64)TOKENS);
        if (OFFSETS >= 0) find_expert(product, turn);
    }

    // Each expert takes as many turns as its tokens need, and a turn that is left gets no tokens.
    // An end before an earlier one counts as that one, so no token is taken twice.
    void find_expert(const Product& product, int turn) {
        constexpr int EACH = 4;  // Experts for each lane, so that 128 wait for memory only once.
        int lane = threadIdx.x % 32, taken = 0;
        tokens = 0;
        for (int first = 0; first <= product.experts; first += 32 * EACH) {
            int ends[1 + EACH] = {taken}, turns[1 + EACH] = {};
            for (int i = 0; i < EACH; i++)
                ends[i + 1] = max(ends[i], product.end_of(first + EACH * lane + i));
            int latest = scan_warp(ends[EACH], [](int a, int b) { return max(a, b); });
            int before = __shfl_up_sync(ALL_LANES, latest, 1);
            for (int& end : ends) end = max(end, lane ? before : 0);
            for (int i = 0; i < EACH; i++)
                turns[i + 1] = turns[i] + ((u32)(ends[i + 1] - ends[i]) + TOKENS - 1) / TOKENS;
            int passed = scan_warp(turns[EACH], [](int a, int b) { return a + b; });
            if (u32 owners = __ballot_sync(ALL_LANES, turn < passed)) {
                int own = turn - (passed - turns[EACH]), index = 0, start = 0, end = 0;
                for (int i = 0; i < EACH; i++)
                    if (turns[i] <= own)
                        index = i, start = ends[i] + (own - turns[i]) * TOKENS, end = ends[i + 1];
                int owner = __ffs(owners) - 1;
                expert = first + EACH * owner + __shfl_sync(ALL_LANES, index, owner);
                first_token = __shfl_sync(ALL_LANES, start, owner);
                tokens = __shfl_sync(ALL_LANES, min(end - start, TOKENS), owner);
                has_weights = expert < product.experts;
                return;
            }
            turn -= __shfl_sync(ALL_LANES, passed, 31), taken = __shfl_sync(ALL_LANES, latest, 31);
        }
    }
};
"""
