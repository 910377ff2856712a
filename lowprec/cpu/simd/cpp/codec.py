"""The functions of one format: loops around the GPU's elements and scale rules."""

LEVELS = r"""
// The GPU searches its table. Here a lane cannot load by itself, so it is compared with every
// entry.
struct Levels {
    static constexpr int COUNT = 1 << BITS, MIDPOINTS = KIND == TABLE ? COUNT - 1 : 0;

    template <bool NOISY> static u32 encode(const float* values, const float* noise, float) {
        u32 code = 0;
        unrolled<MIDPOINTS>([&](auto i) {
            float moved = NOISY ? *values + *noise * (LEVELS[i + 1] - LEVELS[i]) : *values;
            code += moved > LEVELS[COUNT + i];
        });
        return code;
    }

    static float nearest(float value, float) {
        float level = LEVELS[0];
        unrolled<MIDPOINTS>([&](auto i) {
            constexpr float MIDPOINT = LEVELS[COUNT + i], NEXT = LEVELS[i + 1];
            level = value > MIDPOINT ? NEXT : level;
        });
        return level;
    }

    static float decode(u32 code, int) { return LEVELS[code]; }
};
"""

STATISTICS = r"""
// {amax}, or {max, -min} where the format has an offset.
struct Statistics {
    static constexpr int COUNT = HAS_OFFSET ? 2 : 1;
    float top[COUNT];

    static Statistics of(const Spans& spans, i64 at) {
        Statistics statistics = {spans.top[0][at]};
        statistics.top[COUNT - 1] = spans.top[COUNT - 1][at];
        return statistics;
    }
};
"""

SCALES = r"""
template <typename F> inline void set_scales(Spans& spans, F scale_of) {
    i64 count = spans.count;
    SIMD for (i64 i = 0; i < count; i++) {
        Scale scale = scale_of(i);
        spans.multiplier[i] = scale.multiplier, spans.step[i] = scale.step;
        spans.stored[i] = scale.stored, spans.is_broken[i] = scale.is_broken;
        if (HAS_OFFSET) spans.offset[i] = scale.offset, spans.center[i] = scale.center;
        if (HAS_ZERO_POINT) spans.zero[i] = scale.zero;
    }
}
"""

PACKING = r"""
// Eight codes from BITS each to a byte each, and back, by halves, quarters and eighths.
constexpr u64 in_each(int bits, int field) {
    return (field == 64 ? 1 : ~0ull / ((1ull << field) - 1)) * ((1ull << bits) - 1);
}
inline u64 spread(u64 packed) {
    unrolled<3>([&](auto level) {
        constexpr int CODES = 4 >> level;
        constexpr u64 LOW = in_each(CODES * BITS, 16 * CODES);
        packed = (packed & LOW) | (packed >> CODES * BITS & LOW) << 8 * CODES;
    });
    return packed;
}
inline u64 squeeze(u64 codes) {
    unrolled<3>([&](auto level) {
        constexpr int CODES = 1 << level;
        constexpr u64 LOW = in_each(CODES * BITS, 16 * CODES);
        codes = (codes & LOW) | (codes >> 8 * CODES & LOW) << CODES * BITS;
    });
    return codes;
}

// It reads only the bytes of these codes, and may write up to a multiple of 8.
inline void unpack_row(u8* codes, const u8* data, i64 count) {
    i64 bytes = ceil_div(count * BITS, 8);
    if constexpr (BITS == 8) {
        __builtin_memcpy(codes, data, count);
    } else if constexpr (BITS == 4) {
        SIMD for (i64 i = 0; i < bytes; i++)
            write<u16>(codes + 2 * i, (data[i] | data[i] << 4) & 0x0F0F);
    } else {
        i64 whole = bytes < 8 ? 0 : (bytes - 8) / BITS + 1;
        SIMD for (i64 i = 0; i < whole; i++)
            write(codes + 8 * i, spread(read<u64>(data + i * BITS)));
        u64 rest = 0;
        for (i64 byte = whole * BITS; byte < bytes; byte++)
            rest |= (u64)data[byte] << 8 * (byte - whole * BITS);
        for (i64 i = whole; 8 * i < count; i++, rest >>= 8 * BITS)
            write(codes + 8 * i, spread(rest));
    }
}

// The codes are overwritten.
inline void pack_row(u8* codes, u8* data, i64 count) {
    i64 bytes = ceil_div(count * BITS, 8);
    for (i64 i = count; i % 8; i++) codes[i] = 0;
    if constexpr (BITS == 4) {
        SIMD_BY(VECTOR_BYTES) for (i64 i = 0; i < bytes; i++) {
            u16 two = read<u16>(codes + 2 * i);
            data[i] = two | two >> 4;
        }
    } else {
        for (i64 i = 0; BITS < 8 && 8 * i < count; i++)
            write(codes + i * BITS, squeeze(read<u64>(codes + 8 * i)));
        __builtin_memcpy(data, codes, bytes);
    }
}
"""

DECODING = r"""
constexpr u32 MASK = (1 << BITS) - 1;

// The rest of each row of codes becomes zeros.
EXPORT void unpack(u8* codes, i64 pitch, const u8* data, i64 row_bytes, i64 height, i64 width) {
    if (row_bytes * 8 == pitch * BITS && width == pitch) pitch = width *= height, height = 1;
    for (i64 row = 0; row < height; row++, codes += pitch) {
        unpack_row(codes, data + row * row_bytes, width);
        if (width < pitch) __builtin_memset(codes + width, 0, pitch - width);
    }
}

EXPORT void decode(const u8* codes, i64 spans, i64 length, const float* steps, const float* offsets,
                   float* values, Fetcher fetcher) {
    by_widest<VECTOR_BYTES>(length, [&](auto width) {
        constexpr int WIDTH = width;
        for (i64 span = 0, at = 0; span < spans; span++) {
            float step = steps[span], offset = HAS_OFFSET ? offsets[span] : -0.0f;
            for (i64 end = at + length; at < end; at += WIDTH) {
                // Only integers decode fast enough to gain by streams. With AVX-512 their stores
                // alone keep memory busy.
                if (KIND != INTEGER) fetcher.fetch<WIDTH, 16, 1>(at);
                else if (LANES < 16) fetcher.fetch<WIDTH, 16>(at);
                SIMD_OVER(WIDTH) for (int i = 0; i < WIDTH; i++) {
                    float value = Element::decode(codes[at + i] & MASK, 0) * step + offset;
                    write(values + at + i, value);
                }
            }
        }
    });
}

EXPORT void decode_scales(const u32* stored, float global_scale, float* steps, i64 count) {
    SIMD for (i64 i = 0; i < count; i++)
        steps[i] = HAS_GLOBAL_SCALE ? decode_scale(stored[i]) * global_scale
                                    : decode_scale(stored[i]);
}
"""

ENCODING = r"""
inline Scale tensor_scale(const Tensor& tensor, u32 given) {
    if (tensor.source == Tensor::DELAYED) return from_multiplier(tensor.multiplier);
    if (tensor.source == Tensor::FIRST_DELAYED) {
        float multiplier = tensor.amax == 0 ? 1 : delayed_multiplier(tensor.amax, tensor.headroom);
        return checked(from_multiplier(multiplier), {tensor.amax});
    }
    bool is_given = tensor.source == Tensor::GIVEN;
    return checked(is_given ? from_stored(given, 0, 0) : scale_for({tensor.amax}, {}),
                   {tensor.measured});
}

// From the spans' statistics, and any given scales and offsets that they hold.
EXPORT float choose(Spans& spans, const Tensor& tensor) {
    GlobalScale global = HAS_GLOBAL_SCALE ? global_scale_of(tensor.amax) : GlobalScale{};
    if constexpr (PER_TENSOR) {
        Scale scale = tensor_scale(tensor, spans.stored[0]);
        set_scales(spans, [=](i64) { return scale; });
    } else if (tensor.source == Tensor::GIVEN) {
        set_scales(spans, [&](i64 i) {
            Scale scale =
                from_stored(spans.stored[i], HAS_OFFSET ? spans.offset[i] : 0, global.step);
            return checked(scale, Statistics::of(spans, i));
        });
    } else {
        set_scales(spans, [&](i64 i) { return scale_for(Statistics::of(spans, i), global); });
    }
    return global.step;
}

// An element encodes four values. Of those only the first is used, so the compiler drops the rest.
inline u32 encode_one(float value, float noise, float zero) {
    float values[4] = {value}, noises[4] = {noise};
    return Element::encode<STOCHASTIC>(values, noises, zero) & 0xFF;
}

// Of COUNT values, up to a vector of bytes.
template <int COUNT>
inline Narrowed encode_some(const float* values, const float* noise, const Scale& scale) {
    if constexpr (LANES == 8 && KIND == INTEGER && !HAS_ZERO_POINT && !STOCHASTIC) {
        // The same codes in half the instructions, since narrowing clamps four vectors at once.
        constexpr signed char LEAST = -(1 << (BITS - 1));
        constexpr float MOST = -1 - LEAST;
        Vector<float> steps[4] = {};
        for (int i = 0; i < COUNT / LANES; i++) {
            auto own = (read<Vector<float>>(values + i * LANES) - scale.center) * scale.multiplier;
            own *= 1 / Integers::STEP;
            steps[i] = own < MOST ? own : MOST;
        }
        auto whole = (Vector<signed char>)Narrowed::nearest(steps).mixed;
        return {(Bytes)(whole > LEAST ? whole : LEAST) & u8((1 << BITS) - 1)};
    }
    Ints words[4] = {};
    SIMD_OVER(COUNT) for (int i = 0; i < COUNT; i++) {
        float scaled = (read<float>(values + i) - scale.center) * scale.multiplier;
        ((u32*)words)[i] = encode_one(scaled, STOCHASTIC ? noise[i] : 0, scale.zero);
    }
    return Narrowed::of(words);
}

// Spans of a multiple of WIDTH values. It fetches what comes next meanwhile, and packs if it can,
// since a loop of its own for that would leave memory idle.
template <int WIDTH>
inline bool encode_by(const Spans& spans, const float* values, const float* noise, u8* codes,
                      u8* data, Fetcher fetcher) {
    constexpr int COUNT = min(WIDTH, VECTOR_BYTES), PARTS = WIDTH / COUNT;
    bool packs = data && (BITS == 8 || (BITS == 4 && PARTS == 2));
    if (packs) codes = data;
    for (i64 span = 0, at = 0, length = spans.length, count = spans.count; span < count; span++) {
        Scale scale = {spans.multiplier[span]};
        if (HAS_OFFSET) scale.center = spans.center[span];
        if (HAS_ZERO_POINT) scale.zero = spans.zero[span];
        for (i64 end = at + length; at < end; at += WIDTH) {
            fetcher.template fetch<WIDTH, PER_TENSOR ? 16 : 32>(at);
            Narrowed parts[PARTS];
            unrolled<PARTS>([&](auto i) {
                i64 first = at + i * COUNT;
                parts[i] = encode_some<COUNT>(values + first, noise + first, scale);
            });
            if (BITS == 4 && packs) {
                write(data + (u64)at / 2, parts[0].nibbles_with(parts[PARTS - 1]));
                continue;
            }
            unrolled<PARTS>([&](auto i) {
                Bytes bytes = parts[i].in_order();
                __builtin_memcpy(codes + at + i * COUNT, &bytes, COUNT);
            });
        }
    }
    return packs;
}

EXPORT bool encode(const Spans& spans, const float* values, const float* noise, u8* codes, u8* data,
                   const Fetcher& fetcher) {
    bool is_packed;
    by_widest(spans.length, [&](auto width) {
        is_packed = encode_by<width>(spans, values, noise, codes, data, fetcher);
    });
    return is_packed;
}

EXPORT void pack(u8* codes, i64 pitch, u8* data, i64 row_bytes, i64 height, i64 width) {
    if (row_bytes * 8 == pitch * BITS && width == pitch) width *= height, height = 1;
    for (i64 row = 0; row < height; row++)
        pack_row(codes + row * pitch, data + row * row_bytes, width);
}
"""

SEARCH = r"""
// Each span takes the candidate of its choice.
EXPORT void propose(Spans& spans, const Tensor& tensor) {
    GlobalScale global = HAS_GLOBAL_SCALE ? global_scale_of(tensor.amax) : GlobalScale{};
    set_scales(spans,
               [&](i64 i) { return candidate(spans.choice[i], Statistics::of(spans, i), global); });
}

// In units of a power of two near the amax, so that squares stay in range.
EXPORT void square(const Spans& spans, const float* __restrict values, float* __restrict squares) {
    i64 length = spans.length / 8 * 8;
    for (i64 span = 0; span < spans.count; span++, values += length, squares += length) {
        float reach = fmaxf(fabsf(spans.top[0][span]), fabsf(spans.top[HAS_OFFSET][span]));
        float size = fminf(fmaxf(clear_mantissa(reach), SMALLEST_NORMAL), 0x1p126f);
        float unit = float_of((254 << 23) - bits_of(size)), step = spans.step[span] * unit;
        float multiplier = saturate(spans.multiplier[span] * size, FLOAT32_MAX);
        float center = HAS_OFFSET ? spans.center[span] * unit : 0;
        float zero = HAS_ZERO_POINT ? spans.zero[span] : 0;
        SIMD_BY(8) for (i64 i = 0; i < length; i++) {
            float value = read<float>(values + i);
            value = (KIND == FLOAT ? fabsf(value) : value) * unit - center;
            float miss = Element::nearest(value * multiplier, zero) * step - value;
            squares[i] = miss * miss;
        }
    }
}
"""
