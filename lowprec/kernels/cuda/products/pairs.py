"""Codes and scales as pairs of 16-bit floats, which is what the tensor cores take."""

PAIRS = r"""
static_assert(BITS == 4 || BITS == 8, "a lane's codes must fill whole words");
static_assert(INPUT == FLOAT16 || INPUT == BFLOAT16, "the tensor cores take 16-bit floats");

constexpr bool IS_HALF = INPUT == FLOAT16, IS_FLOAT4 = BITS == 4 && KIND == FLOAT;
constexpr int INPUT_BIAS = IS_HALF ? 15 : 127, INPUT_MANTISSA = IS_HALF ? 10 : 7;
static_assert(!SCALES_WEIGHTS || !IS_HALF || HAS_GLOBAL_SCALE, "float16 cannot hold any weight");

constexpr u32 pair_of_two_to(int power) {
    return EACH_HALF * ((INPUT_BIAS + power) << INPUT_MANTISSA);
}

// Two values that x's dtype holds exactly.
inline u32 exact_pair(float low, float high) {
    if (IS_HALF) return round_pair<FLOAT16, true>(low, high);
    return __byte_perm(bits_of(low), bits_of(high), 0x7632);
}

// A dot product does not mind its order, so eight neighbours are paired as is cheapest for their
// codes: bytes in turn, and nibble i with i + 4, which lie alike in the halves of a word.
// This is pair i of eight values of x, or with `flips` pair i ^ 1.
inline u32 pair_of_x(const u32* x, int i, bool flips) {
    bool is_odd = i % 2 != flips;
    if (BITS == 8) return __byte_perm(x[i / 2 * 2], x[i / 2 * 2 + 1], is_odd ? 0x7654 : 0x3210);
    return __byte_perm(x[i / 2], x[i / 2 + 2], is_odd ? 0x7632 : 0x5410);
}

// Moving a 4-bit float's fields into x's dtype gives 2^MOVED times its value. A scale can make up
// for that in its own multiplication, if it is small enough to stay finite: then codes STAY_LOW.
constexpr int MOVED = Floats::BIAS - INPUT_BIAS;

template <bool STAY_LOW> inline u32 pair_of_codes(const u32* codes, int i) {
    if constexpr (BITS == 8) {
        u32 four = codes[i / 2];
        return exact_pair(Element::decode(four, i % 2 * 2), Element::decode(four, i % 2 * 2 + 1));
    } else if constexpr (!IS_FLOAT4) {
        // The code plus 8 goes in the low bits of a number whose last place is 1.
        constexpr u32 BASE = pair_of_two_to(INPUT_MANTISSA) | 8 * EACH_HALF;
        u32 biased = mask_and_flip(*codes >> 4 * i, 15 * EACH_HALF, BASE);
        return fma_pairs<INPUT>(biased, pair_of_two_to(0), BASE | SIGNS);
    } else {
        // Two pairs, far enough apart for their fields not to collide, are moved together.
        constexpr int LOWEST = INPUT_MANTISSA - MANTISSA_BITS, APART = IS_HALF ? 2 : 1;
        constexpr u32 FIELDS = (7 << LOWEST) * EACH_HALF;
        int upper = 4 * (i | APART);
        u32 fields = LOWEST < upper ? *codes >> (upper - LOWEST) : *codes << (LOWEST - upper);
        u32 both = choose_bits(FIELDS | FIELDS >> 4 * APART, fields, *codes << (12 - upper));
        u32 moved = both << (upper - 4 * i) & (FIELDS | SIGNS);
        return STAY_LOW ? moved : fma_pairs<INPUT>(moved, pair_of_two_to(-MOVED));
    }
}

// Scaled weights are 2^WEIGHT_POWER times their values, which keeps the largest of them finite.
constexpr int WEIGHT_POWER = !SCALES_WEIGHTS ? 0 : !HAS_GLOBAL_SCALE ? -1 : IS_HALF ? -7 : -8;

// MX scales below 2 let codes stay low, so stages are checked for any others.
constexpr bool WATCHES_SCALES = SCALES_WEIGHTS && SCALE_IS_E8M0 && IS_FLOAT4;

// What is stored for a block.
struct Block {
    u32 scale;
    float offset;
};

// The same, to apply to pairs of codes. A step that x's dtype cannot hold is the sum of two.
template <bool STAY_LOW> struct PairScale {
    static constexpr bool IS_EXACT = SCALE_BYTES == 1 || SCALE_DTYPE == INPUT;
    u32 step, rest = 0, offset = SIGNS;

    PairScale() = default;

    PairScale(Block block) {
        constexpr int POWER = WEIGHT_POWER - STAY_LOW * MOVED;
        constexpr float STEP_FACTOR = two_to(POWER), OFFSET_FACTOR = two_to(WEIGHT_POWER);
        float wanted = decode_scale(block.scale) * STEP_FACTOR;
        step = SCALE_IS_E8M0 && STAY_LOW ? (block.scale + POWER) * (EACH_HALF << INPUT_MANTISSA)
               : IS_EXACT                ? exact_pair(wanted, wanted)
                                         : twice(wanted);
        if (!IS_EXACT) rest = twice(wanted - widen<INPUT>(step, 0));
        if (HAS_OFFSET) offset = twice(block.offset * OFFSET_FACTOR);
    }

    static u32 twice(float value) { return round_pair<INPUT, true>(value, value); }

    u32 apply(u32 codes) const {
        u32 small = IS_EXACT ? offset : fma_pairs<INPUT>(codes, rest, offset);
        return fma_pairs<INPUT>(codes, step, small);
    }
};
"""
