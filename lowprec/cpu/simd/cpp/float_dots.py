"""Float tokens by weights of any element, for the loop in `dots`."""

TURN = r"""
constexpr int VECTORS = TURN / LANES, TOKEN_BYTES = 4 * TURN;

// Which of a turn's values `decode` leaves in a lane of a vector.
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
    Bytes own = nibbles(read<Bytes>(codes), ARE_BFLOAT16S ? OWN / 2 % 2 : OWN % 2);
    if constexpr (LANES == 16) {
        return look_up(read<Sums>(VALUES), read<Ints>(codes) >> 4 * OWN);
    } else if constexpr (ARE_BFLOAT16S) {
        auto pairs = (Vector<u32>)interleave<u8, OWN / 4>(PLANE<2>[own], PLANE<3>[own]);
        return (Sums)(OWN % 2 ? pairs & opaque(Vector<u32>{} + 0xFFFF0000) : pairs << 16);
    } else {
        return (Sums)interleave<u16, OWN / 2 % 2>(
            interleave<u8, OWN / 4>(PLANE<0>[own], PLANE<1>[own]),
            interleave<u8, OWN / 4>(PLANE<2>[own], PLANE<3>[own]));
    }
}

// Whether its fields can move into a float16, and any code beyond the largest is a NaN there.
constexpr int SIGN_BIT = BITS - 1, SPARE_BITS = max(5 - EXPONENT_BITS, 0);
constexpr bool FITS_FLOAT16 =
    KIND == FLOAT &&
    (EXPONENT_BITS < 5 ? LARGEST_CODE + 2 >= 1 << SIGN_BIT && MANTISSA_BITS > 0
                       : EXPONENT_BITS == 5 && LARGEST_CODE + 1 == 31 << MANTISSA_BITS);

// Of two vectors' codes, but for the bias of their exponents.
inline Shorts as_float16s(const u8* codes) {
    constexpr short MAGNITUDE = 0x7FFF >> SPARE_BITS, KEPT = MAGNITUDE - 0x8000;
    constexpr short LARGEST_HALF = short(LARGEST_CODE << (10 - MANTISSA_BITS));
    Shorts both = widen_bytes<short>(codes);
    both = BITS == 8 ? (Shorts)((Vector<u16>)both << (8 - SPARE_BITS))
                     : (Shorts)((Vector<u16>)both << (16 - BITS)) >> SPARE_BITS;
    Shorts magnitudes = both & MAGNITUDE;
    both &= KEPT;
    if (SPARE_BITS && LARGEST_CODE + 1 < 1 << SIGN_BIT) both |= magnitudes > LARGEST_HALF;
    return both;
}

// A turn's vectors are taken in order, and `held` has what one leaves for the next.
template <int VECTOR> inline Sums decode(const u8* codes, Bytes& held) {
    if constexpr (BITS == 4) {
        return decode_nibbles<VECTOR % 8>(codes + VECTOR / 8 * VECTOR_BYTES);
    } else if constexpr (KIND == INTEGER) {
        Ints whole = widen_bytes<int>(codes + VECTOR * LANES);
        if (BITS < 8) whole = (Ints)((Vector<u32>)whole << (32 - BITS)) >> (32 - BITS);
        return __builtin_convertvector(whole, Sums) * Integers::STEP;
    } else if constexpr (FITS_FLOAT16) {
        if constexpr (VECTOR % 2 == 0) held = (Bytes)as_float16s(codes + VECTOR * LANES);
        auto halves = read<Vector<short, LANES>>((short*)&held + VECTOR % 2 * LANES);
        constexpr float REBIAS = two_to(15 - Floats::BIAS);
        return widen_halves(halves) * REBIAS;
    } else {
        Sums values;
        for (int lane = 0; lane < LANES; lane++)
            values[lane] = VALUES[codes[VECTOR * LANES + lane]];
        return values;
    }
}

// Rounded at each step, as dequantizing is, so that a zero point's code is exactly 0.
template <int VECTOR> inline Sums values_of(const Turn& turn, Bytes& held) {
    Sums scaled = decode<VECTOR>(turn.codes, held) * steps_at<place, VECTOR>(turn.steps);
    return HAS_OFFSET ? opaque(scaled) + steps_at<place, VECTOR>(turn.offsets) : scaled;
}

// With AVX2, tables leave no registers for streams, and take turns with the multiplications. So a
// streamed integer is raised to the top of its lane, and converted. Sums that overflow are redone.
constexpr bool CAN_STREAM = LANES == 8 && SPAN >= STEP;
constexpr bool IS_RAISED = CAN_STREAM && KIND == INTEGER && BITS == 4 && !HAS_OFFSET;
constexpr bool IS_STREAMED = IS_RAISED || (CAN_STREAM && BITS == 8);
constexpr float STREAMED_UNIT = IS_RAISED ? 0x1p-28f * Integers::STEP : 1;

constexpr int raised_place(int vector, int lane) {
    return vector / 8 * STEP + 8 * lane + vector % 4 * 2 + vector / 4 % 2;
}

template <int BYTE> constexpr Table TO_TOP = [](int i) { return i % 4 == 3 ? i - 3 + BYTE : 128; };

// Each four vectors in turn share `highs`, which has their codes at the top of each byte.
template <int VECTOR> inline Sums raise(const u8* codes, Bytes& highs) {
    constexpr int BYTE = VECTOR % 4, SHIFT = VECTOR / 4 % 2 ? 0 : 4;
    if constexpr (BYTE == 0) {
        auto both = read<Vector<u16>>(codes + VECTOR / 8 * VECTOR_BYTES);
        highs = opaque((Bytes)(both << SHIFT) & 0xF0);
    }
    auto words = (Vector<u32>)highs;
    if constexpr (BYTE == 0) words <<= 24;
    else if constexpr (BYTE == 3) words &= opaque(Vector<u32>{} + 0xFF000000);
    else words = (Vector<u32>)look_up(highs, read<Bytes>(TO_TOP<BYTE>.bytes));
    return __builtin_convertvector((Ints)words, Sums);
}

// Whether a vector's lanes lie in other spans than those of the one before it.
constexpr bool starts_spans(Place place, int vector) {
    bool starts = vector % VECTORS == 0;
    for (int lane = 0; lane < LANES && !starts; lane++)
        starts = place(vector, lane) / SPAN != place(vector - 1, lane) / SPAN;
    return starts;
}

template <int TOKENS, int STREAMS>
inline void add_turns(Sums* totals, const Turn (&turns)[STREAMS], const u8* tokens,
                      i64 token_bytes) {
    constexpr bool RAISES = IS_RAISED && STREAMS > 1;
    constexpr Place PLACE = RAISES ? raised_place : place;
    // Each sum waits for the last, so few cells take several in turn.
    constexpr int CELLS = STREAMS * TOKENS, CHAINS = SPAN < STEP ? 1 : 4 / CELLS;
    Sums sums[CELLS][CHAINS], weights, values[TOKENS];
    Bytes held[STREAMS];
    unrolled<VECTORS * CELLS>([&](auto number) {
        constexpr int VECTOR = number / CELLS, CELL = number % CELLS;
        constexpr int STREAM = CELL / TOKENS, TOKEN = CELL % TOKENS;
        const Turn& turn = turns[STREAM];
        Sums* own = sums[CELL];
        // An offset that was added to the sum instead could cancel most of it.
        if constexpr (TOKEN == 0 && HAS_OFFSET) weights = values_of<VECTOR>(turn, held[STREAM]);
        else if constexpr (TOKEN == 0 && RAISES) weights = raise<VECTOR>(turn.codes, held[STREAM]);
        else if constexpr (TOKEN == 0) weights = decode<VECTOR>(turn.codes, held[STREAM]);
        if constexpr (STREAM == 0)
            values[TOKEN] = ((const Sums*)(tokens + TOKEN * token_bytes))[VECTOR];
        if constexpr (starts_spans(PLACE, VECTOR))
            for (int i = 0; i < CHAINS; i++) own[i] = -Sums{};  // Adding to -0 is free.
        own[VECTOR % CHAINS] += weights * values[TOKEN];
        if constexpr (RAISES) keep_in_order(own[0]);  // Or registers would spill.
        if constexpr (starts_spans(PLACE, VECTOR + 1)) {
            for (int half = CHAINS / 2; half; half /= 2)
                for (int i = 0; i < half; i++) own[i] += own[i + half];
            totals[CELL] += HAS_OFFSET ? own[0] : own[0] * steps_at<PLACE, VECTOR>(turn.steps);
        }
    });
}

template <Place place>
inline void reorder(const float* __restrict from, float* __restrict to, i64 length) {
    for (; length > 0; length -= STEP, from += STEP, to += STEP) {
        UNROLL(128) for (int i = 0; i < STEP; i++) to[i] = from[place(i / LANES, i % LANES)];
    }
}

EXPORT void arrange(const void* values, const float*, const Band& band, i64 token) {
    float* target = (float*)(band.tokens + token * band.token_bytes);
    if (IS_RAISED && band.token_count == 1)
        reorder<raised_place>((const float*)values, target, band.length);
    else reorder<place>((const float*)values, target, band.length);
}

// The band's values, in the order of an arranged token, for many tokens to share.
EXPORT void fill_panel(const Band& band) {
    Sums* target = (Sums*)band.panel;
    for (i64 row = 0, turns = band.length / TURN, ahead = band.ahead; row < band.rows; row++) {
        Turn turn = Turn::first_of(band, row);
        for (i64 left = turns; left > 0; left--, turn = turn + 1) {
            turn.fetch(ahead);
            Sums values[VECTORS];
            Bytes held;
            unrolled<VECTORS>([&](auto i) { values[i] = values_of<i>(turn, held); });
            unrolled<VECTORS>([&](auto i) { *target++ = values[i]; });
        }
    }
}
"""

DOT = r"""
EXPORT void dot(const Band& band) { dot_by_turns(band); }
"""
