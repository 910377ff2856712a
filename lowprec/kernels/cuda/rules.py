"""Scale rules. Each defines `apply_rule`, one float32 operation at a time, as the reference."""

SCALE = r"""
// A value's code is round((x - center) * multiplier) + zero, and a code is worth
// code * step + offset. `stored` holds the bits that go in the scale array.
struct Scale {
    float multiplier, step;
    u32 stored;
    float offset = 0, center = 0, zero = 0;
    bool is_broken = false;  // The block holds a NaN or an infinity.
};

inline float reciprocal(float step) {
    return step == 0 ? FLOAT32_MAX : saturate(1 / step, FLOAT32_MAX);
}

// A scale that no rule chose. The tensor cores ignore the sign of one under a global scale.
inline Scale from_stored(u32 stored, float offset, float global_step) {
    if (HAS_GLOBAL_SCALE) stored &= 0x7F;
    float step = HAS_GLOBAL_SCALE ? decode_scale(stored) * global_step : decode_scale(stored);
    Scale scale = {reciprocal(step), step, stored, offset, HAS_ZERO_POINT ? 0 : offset};
    if (HAS_ZERO_POINT) {
        float zero = step == 0 ? -FLOAT32_MAX : rintf((0.0f - offset) * scale.multiplier);
        scale.zero = fminf(fmaxf(zero, -LARGEST - 1), LARGEST);
        scale.offset = 0.0f - scale.zero * step;
    }
    scale.is_broken = !is_finite(step) || !is_finite(offset);
    return scale;
}
"""

RULE_TOOLS = r"""
// The upper level of a format with two levels of scale.
struct GlobalScale {
    float multiplier, step;
};

inline float ratio(float top, float amax) {
    return fminf(top / (amax == 0 ? top : amax), FLOAT32_MAX);
}

inline GlobalScale global_scale_of(float amax) {
    float multiplier = ratio(448 * LARGEST, amax);
    return {multiplier, is_finite(amax) ? 1 / multiplier : float_of(NAN_BITS)};
}

inline float clear_mantissa(float value) { return float_of(bits_of(value) & 0xFF800000); }

inline Scale from_multiplier(float multiplier) {
    float step = 1 / multiplier;
    return {multiplier, step, bits_of(step)};
}

// An integer step as it can be stored, rounded up so that nothing clips.
inline Scale from_step(float step) {
    if (step > 0) step = fmaxf(step, SMALLEST_NORMAL);
    u32 stored = bits_of(step);
    if constexpr (SCALE_DTYPE == FLOAT16 || SCALE_DTYPE == BFLOAT16) {
        stored = narrow<SCALE_DTYPE>(step);
        stored += decode_scale(stored) < fminf(step, largest_of<SCALE_DTYPE>());
        step = decode_scale(stored);
    }
    return {reciprocal(step), step, stored};
}

struct Range {
    float half, mid;

    // From max and -min. Adding 0 leaves neither end as -0.
    static Range of(const float* top) {
        float high = top[0] + 0.0f, low = 0.0f - top[Statistics::COUNT - 1];
        return {high * 0.5f - low * 0.5f, high * 0.5f + low * 0.5f};
    }
};
"""

_SIGNATURE = "inline Scale apply_rule(const float* top, const GlobalScale& global)"

_BODIES = {
    "standard": r"""
    if (!HAS_OFFSET) return from_step(top[0] / LARGEST);
    Range range = Range::of(top);
    Scale scale = from_step(range.half / (LARGEST + 0.5f));
    scale.center = scale.offset = range.mid + scale.step * 0.5f;
    return scale;
""",
    "zero_point": r"""
    float widened[] = {fmaxf(top[0], 0), fmaxf(top[1], 0)};
    Scale scale = from_step(Range::of(widened).half / (LARGEST + 0.5f));
    float zero = rintf(widened[1] * scale.multiplier - (LARGEST + 1));
    scale.zero = fminf(fmaxf(zero, -LARGEST - 1), LARGEST);
    scale.offset = 0.0f - scale.zero * scale.step;
    return scale;
""",
    "deepspeed": r"""
    Range range = HAS_OFFSET ? Range::of(top) : Range{top[0], 0};
    Scale scale = from_multiplier(ratio(LARGEST + 1, range.half));
    scale.center = scale.offset = range.mid;
    return scale;
""",
    "integer": r"""
    float reach = fmaxf(rintf(top[0] + 0.5f), 1), step = reach / LARGEST;
    return {LARGEST / reach, step, bits_of(step)};
""",
    "fp8": r"""
    float multiplier = ratio(LARGEST, EPSILON > 0 ? fmaxf(top[0], EPSILON) : top[0]);
    return from_multiplier(POWER_OF_TWO ? clear_mantissa(multiplier) : multiplier);
""",
    "mx": r"""
    u32 exponent = max(int((bits_of(top[0]) + EXPONENT_CARRY) >> 23) - EMAX, 0);
    if (EMAX < 1) exponent = min(exponent, 254u);
    u32 multiplier = (254 - exponent) << 23;
    if (EMAX < 2) multiplier = max(multiplier, 1u << 22);  // The least is subnormal.
    return {float_of(multiplier), decode_scale(exponent), exponent};
""",
    "nvfp4": r"""
    float wanted[4] = {top[0] * (global.multiplier * (1 / LARGEST))};
    u32 stored = E4M3::encode<false>(wanted, nullptr) & 0xFF;
    float step = decode_scale(stored) * global.step;
    return {reciprocal(step), step, stored};
""",
}

RULES = {name: f"\n{_SIGNATURE} {{{body}}}\n" for name, body in _BODIES.items()}

CHECKED = r"""
inline Scale checked(Scale scale, const Statistics& statistics) {
    constexpr u32 NAN_SCALE = SCALE_IS_E8M0             ? 0xFF
                              : SCALE_DTYPE == BITS8    ? 0x7F
                              : SCALE_DTYPE == FLOAT16  ? 0x7E00
                              : SCALE_DTYPE == BFLOAT16 ? NAN_BITS >> 16
                                                        : NAN_BITS;
    for (float top : statistics.top) scale.is_broken |= !is_finite(top);
    if (scale.is_broken) scale.stored = NAN_SCALE, scale.step = scale.offset = float_of(NAN_BITS);
    return scale;
}

inline Scale scale_for(const Statistics& statistics, const GlobalScale& global) {
    Scale scale = apply_rule(statistics.top, global);
    scale.is_broken = HAS_GLOBAL_SCALE && !is_finite(global.step);
    return checked(scale, statistics);
}
"""
