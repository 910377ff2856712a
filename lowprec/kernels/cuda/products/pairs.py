"""Codes, scales and x as pairs of 16-bit floats, which is what the tensor cores take.

A value that OPERAND cannot hold is the sum of up to three bfloat16 digits, each multiplied apart.
"""

PAIRS = r"""
static_assert(OPERAND == FLOAT16 || OPERAND == BFLOAT16, "the tensor cores take 16-bit floats");
// Whether x stands for the 8-bit codes of a, which are stored or else cast from it on the way.
constexpr bool X_IS_CODED = X < 0 || CASTS_X;
static_assert(X_DIGITS == 1 ? INPUT == OPERAND || X_IS_CODED : OPERAND == BFLOAT16,
              "x is never rounded");
static_assert(WEIGHT_DIGITS == 1 || (OPERAND == BFLOAT16 && !SCALES_WEIGHTS), "digits are exact");
static_assert(KIND != TABLE || BITS == 4 || WEIGHT_DIGITS > 1, "registers hold 16 levels");

static_assert(ROUNDS_SCALES || !ACROSS_ROWS, "the rest of a step is found for only one half");

constexpr bool IS_HALF = OPERAND == FLOAT16, IS_E2M1 = KIND == FLOAT && Floats::IS_E2M1;
constexpr int OPERAND_BIAS = IS_HALF ? 15 : 127, OPERAND_MANTISSA = IS_HALF ? 10 : 7;
static_assert(!CODE_POWER || SCALES_WEIGHTS, "only the scale of a pair makes up for that power");

constexpr u32 pair_of_two_to(int power) {
    return EACH_HALF * ((OPERAND_BIAS + power) << OPERAND_MANTISSA);
}

// Two values that OPERAND holds exactly.
inline u32 exact_pair(float low, float high) {
    if (IS_HALF) return round_pair<FLOAT16, true>(low, high);
    return __byte_perm(bits_of(low), bits_of(high), 0x7632);
}

// The leading digits of two values, which keep what is left. That of an infinity is finite.
inline u32 take_digits(float& low, float& high, bool is_first) {
    auto rest = [=](float value) {
        if (is_first) value = saturate(value, FLOAT32_MAX);
        return value - float_of(bits_of(value) & 0xFFFF0000);
    };
    u32 pair = exact_pair(low, high);
    low = rest(low), high = rest(high);
    return pair;
}

// A dot product does not mind its order, so eight neighbours are paired as is cheapest for their
// codes: bytes and indices in turn, and otherwise code i with i + 4.
constexpr bool PAIRS_IN_TURN = BITS == 8 || KIND == TABLE;
constexpr int member(int i, int half) { return PAIRS_IN_TURN ? 2 * i + half : i + 4 * half; }

// Pair i of eight values of x, or with `flips` pair i ^ 1.
inline u32 pair_of_x(const u32* x, int i, bool flips) {
    bool is_odd = i % 2 != flips;
    if (PAIRS_IN_TURN) return __byte_perm(x[i / 2 * 2], x[i / 2 * 2 + 1], is_odd ? 0x7654 : 0x3210);
    return __byte_perm(x[i / 2], x[i / 2 + 2], is_odd ? 0x7632 : 0x5410);
}

// Eight codes, from bit `first` of some words on.
struct EightCodes {
    const u32* words;
    int first = 0;

    // COUNT bits from a code's first on, and any others above them.
    template <int COUNT> u32 from(int code) const {
        int word = (first + code * BITS) / 32, skip = (first + code * BITS) % 32;
        if (skip + COUNT <= 32) return words[word] >> skip;
        return __funnelshift_r(words[word], words[word + 1], skip);
    }

    // The codes of pair i, each moved to start at bit `to` of its half, amid other bits.
    u32 placed(int i, int to) const {
        constexpr int EACH = BITS <= 4 ? 4 : 2;  // Codes that are gathered into a half at once.
        int lowest = i / EACH * EACH, skip = i % EACH * BITS;
        u32 halves = BITS == 4 ? from<32>(0)
                               : __byte_perm(from<EACH * BITS>(lowest),
                                             from<EACH * BITS>(lowest + 4), 0x5410);
        return skip > to ? halves >> (skip - to) : halves << (to - skip);
    }
};

// Four codes of each of two lines, as eight whose pair i is code i of both.
inline Words<2> merged_fours(u32 low, u32 high) {
    if (BITS == 8) return {__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362)};
    if (BITS == 4 && PAIRS_IN_TURN)
        return {__byte_perm(choose_bits(0x0F0F, low, high << 4),
                            choose_bits(0x0F0F, low >> 4, high), 0x5140)};
    if (BITS == 4) return {__byte_perm(low, high, 0x5410)};
    u64 both = low & ((1ull << 4 * BITS) - 1) | (u64)high << 4 * BITS;
    return {u32(both), u32(both >> 32)};
}

// A byte for each of the four nibbles in one half of a word, out of a table of 16.
template <u32 A, u32 B, u32 C, u32 D> inline u32 look_up(u32 nibbles, int half) {
    u32 within = (nibbles & 0x77777777) >> 16 * half;
    u32 is_upper = choose_bytes(nibbles << 4, nibbles, half ? 0xFBEA : 0xD9C8);
    return choose_bits(is_upper, choose_bytes(kept_in_register(C), D, within),
                       choose_bytes(kept_in_register(A), B, within));
}

// Moving a float's fields into OPERAND gives 2^MOVED times its value. A scale can make up for that
// in its own multiplication, if it is small enough to stay finite: then codes STAY_LOW.
constexpr int MOVED = Floats::BIAS - OPERAND_BIAS;

// The lower or the upper two of four 8-bit codes of either operand.
template <typename F> inline u32 pair_of_bytes(u32 four, int upper) {
    if constexpr (IS_HALF) return F::float16s(four, upper);
    else return exact_pair(F::value(four, 2 * upper), F::value(four, 2 * upper + 1));
}

// 2^CODE_POWER times the values of pair i.
template <bool STAY_LOW> inline u32 pair_of_codes(EightCodes codes, int i) {
    if constexpr (BITS == 8) {
        u32 pair = pair_of_bytes<Factor>(codes.from<32>(i / 2 * 4), i % 2);
        return CODE_POWER ? fma_pairs<OPERAND>(pair, pair_of_two_to(CODE_POWER)) : pair;
    } else if constexpr (KIND == TABLE) {
        u32 low = look_up<TABLE_0, TABLE_1, TABLE_2, TABLE_3>(codes.from<32>(0), i / 2);
        u32 high = look_up<TABLE_4, TABLE_5, TABLE_6, TABLE_7>(codes.from<32>(0), i / 2);
        return __byte_perm(low, high, i % 2 ? 0x7362 : 0x5140);
    } else if constexpr (KIND == INTEGER) {
        // Counted from the least, it goes in the low bits of a number whose last place is a step.
        // Where two fit there, the second is not moved down, which saves a shift.
        int up = 2 * BITS <= OPERAND_MANTISSA ? i % 2 * BITS : 0;
        int power = OPERAND_MANTISSA - MANTISSA_BITS - up;
        u32 least = EACH_HALF << (up + BITS - 1), field = 2 * least - (EACH_HALF << up);
        u32 biased = mask_and_flip(codes.placed(i, up), field, pair_of_two_to(power) | least);
        return fma_pairs<OPERAND>(biased, pair_of_two_to(CODE_POWER),
                                  pair_of_two_to(power + CODE_POWER) | least | SIGNS);
    } else {
        constexpr int LOWEST = OPERAND_MANTISSA - MANTISSA_BITS, APART = IS_HALF ? 2 : 1;
        constexpr u32 FIELDS = (((1 << (BITS - 1)) - 1) << LOWEST) * EACH_HALF;
        // Two pairs of e2m1, far enough apart for their fields not to collide, are moved together.
        int upper = IS_E2M1 ? i | APART : i;
        u32 both = choose_bits(IS_E2M1 ? FIELDS | FIELDS >> 4 * APART : FIELDS,
                               codes.placed(upper, LOWEST), codes.placed(upper, 16 - BITS));
        u32 moved = both << (upper - i) * BITS & (FIELDS | SIGNS);
        return STAY_LOW ? moved : fma_pairs<OPERAND>(moved, pair_of_two_to(CODE_POWER - MOVED));
    }
}

// Scaled weights are 2^WEIGHT_POWER times their values, which keeps the largest of them finite.
constexpr int WEIGHT_POWER = !SCALES_WEIGHTS ? 0 : !HAS_GLOBAL_SCALE ? -1 : IS_HALF ? -7 : -8;

constexpr bool STAYS_LOW = IS_E2M1 && HAS_GLOBAL_SCALE && SCALES_WEIGHTS;  // Its scales are small.

// MX scales below 2 let codes stay low, so stages are checked for any others.
constexpr bool WATCHES_SCALES =
    SCALES_WEIGHTS && SCALE_IS_E8M0 && IS_E2M1 && !IS_HALF && !ACROSS_ROWS;

// What is stored for a block.
struct Block {
    u32 scale;
    float offset;

    // In float32, as it would be dequantized.
    float weight(EightCodes codes, int which) const {
        float code = Element::decode(codes.from<BITS>(which) & ((1 << BITS) - 1), 0);
        float scaled = GROUP ? code * decode_scale(scale) : code;
        return saturate(HAS_OFFSET ? scaled + offset : scaled, FLOAT32_MAX);
    }
};

// Those of a pair's two codes, to apply to pairs. A step may be the sum of two.
template <bool STAY_LOW> struct PairScale {
    static constexpr bool IS_EXACT = SCALE_BYTES == 1 || SCALE_DTYPE == OPERAND;
    static constexpr bool HAS_REST = !IS_EXACT && !ROUNDS_SCALES;
    u32 step, rest = 0, offset = SIGNS;

    PairScale() = default;

    PairScale(Block first, Block second) {
        constexpr int POWER = WEIGHT_POWER - CODE_POWER - STAY_LOW * MOVED;
        constexpr float STEP_FACTOR = two_to(POWER), OFFSET_FACTOR = two_to(WEIGHT_POWER);
        float low = decode_scale(first.scale) * STEP_FACTOR;
        float high = decode_scale(second.scale) * STEP_FACTOR;
        step = WATCHES_SCALES && STAY_LOW ? (first.scale + POWER) * (EACH_HALF << OPERAND_MANTISSA)
               : IS_EXACT                 ? exact_pair(low, high)
                                          : rounded(low, high);
        if (HAS_REST) rest = rounded(low - widen<OPERAND>(step, 0), high - widen<OPERAND>(step, 0));
        if (HAS_OFFSET)
            offset = rounded(first.offset * OFFSET_FACTOR, second.offset * OFFSET_FACTOR);
    }

    static u32 rounded(float low, float high) { return round_pair<OPERAND, true>(low, high); }

    u32 apply(u32 codes) const {
        u32 small = HAS_REST ? fma_pairs<OPERAND>(codes, rest, offset) : offset;
        return fma_pairs<OPERAND>(codes, step, small);
    }
};
"""
