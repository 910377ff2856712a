"""What a launch is told, and how a thread block finds its matrices, tokens and rows."""

EXTENT = r"""
// Of one matrix of a quantized operand. A line is a stored row of codes.
struct Extent {
    Divisor lines, lines_per_tensor;
    i64 line_bytes, groups, padded_lines, padded_groups;
};
"""

# It is that of b, and within the namespace `second` that of a quantized a.
FACTOR = r"""
struct Factor {
    static constexpr int CODE_BITS = BITS, BLOCK_LENGTH = GROUP, SCALE_SIZE = SCALE_BYTES;

    const Operands& operands;
    const Extent& extent;

    const u8* codes(i64 matrix, i64 line) const {
        i64 lines = extent.lines.value;
        return operands.array<u8>(DATA_SLOT) + (matrix * lines + line) * extent.line_bytes;
    }

    i64 scale_index(i64 matrix, u64 line, i64 group) const {
        return scale_position(ORDER, extent.padded_lines, extent.padded_groups, matrix,
                              line / SCALE_HEIGHT, group);
    }

    const u8* scales() const { return operands.array<u8>(SCALE_SLOT); }
    u32 stored_scale(u64 index) const { return scale_bits(scales(), index); }
    static float decoded(u32 stored) { return decode_scale(stored); }
    static float value(u32 codes, int i) { return Element::decode(codes, i); }

    // The lower or the upper two of four 8-bit codes, which float16 must hold.
    static u32 float16s(u32 four, int upper) {
        constexpr bool IS_NATIVE = converts_natively(EXPONENT_BITS, MANTISSA_BITS, LARGEST_CODE);
        if constexpr (KIND == INTEGER) {  // In the low bits of a number whose last place is a step.
            constexpr u32 BASE = 0x00010001 * (25 - MANTISSA_BITS << 10);
            u32 biased = __byte_perm(four ^ 0x80808080, BASE, upper ? 0x5352 : 0x5150);
            return fma_pairs<FLOAT16>(biased, 0x3C003C00, BASE | 0x80808080);
        } else if constexpr (!IS_NATIVE) {
            return round_pair<FLOAT16, true>(value(four, 2 * upper), value(four, 2 * upper + 1));
        } else if constexpr (EXPONENT_BITS == 4) {
            return e4m3_to_float16s(four >> 16 * upper);
        } else {
            return __byte_perm(four, 0, upper ? 0x3424 : 0x1404);
        }
    }

    // Of a line that is counted through all matrices.
    u32 first_scale(int line) const {
        auto [matrix, within] = extent.lines.divide(line);
        return scale_index(matrix, within, 0);
    }

    u32 scale_at(u32 first, u32 position) const {
        return first + (u32)scale_index(0, 0, position / (GROUP + !GROUP));
    }

    // The part of a step that is the same all along a line.
    float line_scale(i64 matrix, i64 line) const {
        if (PER_TENSOR || HAS_GLOBAL_SCALE) {
            line += matrix * extent.lines.value;
            i64 tensor = extent.lines_per_tensor.divide(line).quotient;
            return operands.array<float>(HAS_GLOBAL_SCALE ? GLOBAL_SCALE_SLOT : SCALE_SLOT)[tensor];
        }
        return GROUP ? 1 : decoded(stored_scale(scale_index(matrix, line, 0)));
    }
};
"""

TILE = r"""
template <bool IS_FIRST, typename First, typename Second> struct Either {
    using Type = First;
};
template <typename First, typename Second> struct Either<false, First, Second> {
    using Type = Second;
};
using Sum = Either<INPUT == FLOAT64, double, float>::Type;

template <typename T, typename Array, typename Work> inline void each_of(Array& array, Work work) {
    #pragma unroll
    for (int i = 0; i < sizeof(array) / sizeof(T); i++) work(((T*)array)[i]);
}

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

// One of the product's leading dimensions. A step of 0 broadcasts an operand along it.
struct Dimension {
    Divisor size;
    i64 a_step, b_step;  // In matrices.
};

// A turn is TOKENS of one matrix's tokens. The lines of b are `rows`, unless blocks run across.
struct Product {
    Operands operands;
    Divisor row_tiles, turns;
    i64 tokens, rows, length, experts;
    i64 tokens_done;  // By a launch before this one.
    i64 token_stride, bias_stride;  // The second is from expert to expert.
    Extent b_extent, a_extent;
    Dimension batch[BATCH_DIMS ? BATCH_DIMS : 1];  // The last comes first.

    Factor b() const { return {operands, b_extent}; }
    second::Factor a() const { return {operands, a_extent}; }

    Sum bias(i64 expert, i64 row) const {
        if (BIAS < 0) return 0;
        return read_value<BIAS_DTYPE>(operands.array<u8>(BIAS), expert * bias_stride + row);
    }

    // Offsets divide the tokens, or else the length. What is past the last end belongs to one more
    // expert, who has no weights.
    int end_of(i64 expert) const {
        i64 whole = DIVIDES_LENGTH ? length : tokens;
        if (expert >= experts) return whole;
        return max(min(operands.index(OFFSETS, OFFSETS_DTYPE, expert), whole), 0ll);
    }
};
constexpr bool DIVIDES_TOKENS = OFFSETS >= 0 && !DIVIDES_LENGTH;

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
    i64 first_token, first_output, first_row;  // Rows of a, of the product and of b's matrix.
    int tokens, rows, expert = 0, matrix = 0;  // A matrix of b, and one of the product.
    bool has_weights = true;

    Tile() = default;

    Tile(const Product& product, i64 turn, i64 row_tile) {
        first_row = row_tile * ROWS, rows = min(product.rows - first_row, (i64)ROWS);
        if (BATCH_DIMS) {
            Division within = product.turns.divide(turn);
            matrix = within.quotient, turn = within.remainder;
        }
        first_token = product.tokens_done + turn * TOKENS;
        tokens = min(product.tokens - first_token, (i64)TOKENS);
        if (DIVIDES_TOKENS) find_expert(product, turn);
        first_output = matrix * product.tokens + first_token;
        for (int dim = 0, outer = matrix; dim < BATCH_DIMS; dim++) {
            const Dimension& own = product.batch[dim];
            Division index = own.size.divide(outer);
            first_token += index.remainder * own.a_step * product.tokens;
            expert += index.remainder * own.b_step, outer = index.quotient;
        }
    }

    // In order of rows, and then of turns.
    static Tile numbered(const Product& product, u32 number) {
        auto [turn, row_tile] = product.row_tiles.divide(number);
        return {product, turn, row_tile};
    }

    // Of all matrices, or all experts.
    static u32 count_turns(const Product& product) {
        constexpr int BEYOND = 0x7FFFFFFF;
        if (DIVIDES_TOKENS) return BEYOND - Tile().find_expert(product, BEYOND);
        u32 turns = product.turns.value;
        for (int dim = 0; dim < BATCH_DIMS; dim++) turns *= product.batch[dim].size.value;
        return turns;
    }

    // Each expert takes as many turns as its tokens need. A turn beyond them all gets no tokens,
    // and how far beyond is returned. An end before an earlier one counts as that one, so no token
    // is taken twice.
    int find_expert(const Product& product, int turn) {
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
                return 0;
            }
            turn -= __shfl_sync(ALL_LANES, passed, 31), taken = __shfl_sync(ALL_LANES, latest, 31);
        }
        return turn;
    }
};
"""
