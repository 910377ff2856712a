"""Quantizing, a piece at a time: load, measure, choose scales, encode and pack."""

MEASURING = r"""
// A float's key orders as an integer, with a NaN at the end of its sign. It is its own inverse.
template <typename T> inline T key_of(T bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); }
constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };

enum Statistic { MAGNITUDE, HIGHEST, DEPTH };

// The key of the greatest in each span. `keys` has room for eight times as many.
template <Statistic WHICH>
APART void measure_spans(const float* values, i64 spans, i64 length, int* keys, Fetcher fetcher) {
    auto eight = [&](i64 at) {
        Ints8 bits = read<Ints8>(values + at);
        return WHICH == MAGNITUDE ? bits & 0x7FFFFFFF : WHICH == DEPTH ? ~key_of(bits) : key_of(bits);
    };
    by_widest(length, [&](auto width) {
        for (i64 span = 0; span < spans; span++, values += length) {
            Ints8 top = eight(0);
            for (i64 at = 0; at < length; at += width) {
                fetcher.fetch<width>(span * length + at);
                Ints8 own = eight(at);
                for (int i = 8; i < width; i += 8) own = larger(own, eight(at + i));
                top = larger(top, own);
            }
            *(Ints8*)(keys + 8 * span) = top;
        }
    });
    for (int each = 8; each > 1; each /= 2) halve(keys, spans * each, larger);
}

// Repeating a row's last value changes no block's statistics.
inline void repeat_edge(float* values, i64 pitch, Piece piece) {
    for (i64 row = 0; row < piece.height && piece.width < pitch; row++, values += pitch)
        for (i64 i = piece.width; i < pitch; i++) values[i] = i ? values[i - 1] : 0;
}

inline void raise_to(u32* shared, u32 bits) {
    u32 seen = __atomic_load_n(shared, __ATOMIC_RELAXED);
    while (seen < bits &&
           !__atomic_compare_exchange_n(shared, &seen, bits, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
}

// Each tensor's amax, into zeros.
struct Measurer {
    const Measuring& plan;
    const Operands& operands;
    Arena arena;
    float* values = arena.buffer<float>(plan.cut.height * plan.cut.width);
    int* keys = arena.buffer<int>(8);

    void run(i64 item) {
        for_pieces(plan.cut, item, [&](Piece piece) {
            i64 pitch = max<i64>(round_up(piece.width, 8), 8);
            const float* source = plan.hadamard ? 0 : float_rows(plan.x, operands.x, piece, pitch);
            if (!source) load_rotated(plan.x, operands.x, piece, plan.hadamard, values, pitch);
            if (!source) repeat_edge(values, pitch, piece), source = values;
            measure_spans<MAGNITUDE>(source, 1, piece.height * pitch, keys, {(u64)(source + 256), 4});
            u32 amax = keys[0] > 0x7F800000 ? NAN_BITS : keys[0];
            raise_to((u32*)operands.measured + piece.row / plan.cut.rows, amax);
        });
    }

    void record(i64) {
        if (operands.statistics) write(operands.statistics, *(u32*)operands.measured);
        if (operands.history) raise_to((u32*)operands.history, *(u32*)operands.measured);
    }
};
KERNEL(measure, Measurer, Measuring, run)
KERNEL(record, Measurer, Measuring, record)
"""

NOISE = r"""
// The count moves atomically, so that no two calls find the same.
EXPORT i64 draw(const void*, const Operands& operands, i64, u8* memory) {
    if (!memory) return 0;
    u64 *state = (u64*)operands.random_state, *found = (u64*)operands.draw;
    found[0] = state[0], found[1] = __atomic_fetch_add(state + 1, 1, __ATOMIC_RELAXED);
    return 0;
}

// `cpu.reference.noise` describes the counter. `words` has room for a row's bytes.
APART void fill_noise(const Quantizing& plan, const Operands& operands, Piece piece, u32* words,
                     float* noise, i64 pitch) {
    u64 seed = operands.draw ? read<u64>(operands.draw) : (u64)operands.seed;
    u64 call = operands.draw ? read<u64>(operands.draw + 8) : 0;
    u32 labels = plan.axis << 8 | u32(call >> 32) << 16, tensor = (u64)operands.tensor_index;
    i64 skipped = piece.column % 16, draws = ceil_div(skipped + pitch, 16);
    for (i64 row = 0; row < piece.height; row++, noise += pitch) {
        u64 first = (piece.row + row) * ceil_div(plan.layout.length, 16) + piece.column / 16;
        SIMD for (i64 i = 0; i < draws; i++) {
            u64 at = first + i;
            uint4 own = philox({u32(at), u32(at >> 32) | labels, tensor, u32(call)}, seed);
            words[4 * i] = own.x, words[4 * i + 1] = own.y;
            words[4 * i + 2] = own.z, words[4 * i + 3] = own.w;
        }
        const u8* bytes = (const u8*)words + skipped;
        SIMD for (i64 i = 0; i < pitch; i++) noise[i] = (bytes[i] - 127.5f) / 256;
    }
}
"""

SEARCHING = r"""
// Neighbours, then their sums, and so on, as in `cpu.reference.search`. It overwrites the terms.
inline float sum_in_pairs(float* terms, i64 count, i64 step = 1) {
    for (i64 distance = 1; distance < count; distance *= 2)
        for (i64 i = 0; i + distance < count; i += 2 * distance)
            terms[i * step] += terms[(i + distance) * step];
    return terms[0];
}

// The squared errors of every candidate for a piece's blocks, added up part by part.
struct Search {
    const Quantizing& plan;
    const Operands& operands;
    float *errors, *squares, *weights;

    Search(const Quantizing& plan, const Operands& operands, Arena& arena)
        : plan(plan), operands(operands), errors(arena.take<float>(plan.candidates * MOST_SPANS)),
          squares(arena.buffer<float>(plan.candidates ? plan.cut.height * plan.part : 0)),
          weights(arena.buffer<float>(operands.importance ? plan.part : 0)) {}

    // Dequantizing spreads a rotated value's error evenly over its run.
    void load_weights(Piece part) {
        for (i64 i = 0; i < part.width; i++)
            weights[i] = fabsf(scalar(operands.importance, plan.importance_dtype, part.column + i));
        i64 run = plan.layout.hadamard;
        for (i64 start = 0; run && start + run <= part.width; start += run) {
            float mean = sum_in_pairs(weights + start, run) / run;
            for (i64 i = 0; i < run; i++) weights[start + i] = mean;
        }
    }

    // It leaves each block's error at the place of each of its spans.
    APART void sum_squares(const Spans& spans, Piece part, i64 pitch) {
        for (i64 row = 0; row < part.height; row++) {
            float* own = squares + row * pitch;
            if (operands.importance) {
                SIMD for (i64 i = 0; i < part.width; i++) own[i] *= weights[i];
            }
            for (i64 i = part.width; i < pitch; i++) own[i] = 0;
        }
        i64 length = spans.length, across = pitch / length;
        for (; length % 2 == 0; length /= 2)
            halve(squares, spans.count * length, [](auto a, auto b) { return a + b; });
        for (i64 i = 0; length > 1 && i < spans.count; i++)
            squares[i] = sum_in_pairs(squares + i * length, length);
        if (!plan.is_square) return;
        for (i64 i = 0; i < across; i++) sum_in_pairs(squares + i, part.height, across);
        for (i64 i = across; i < spans.count; i++) squares[i] = squares[i - across];
    }

    void add(Spans& spans, const Tensor& tensor, Piece part, const float* values, i64 pitch,
             bool is_first) {
        if (operands.importance) load_weights(part);
        i64 count = spans.count;
        for (i64 number = 0; number < plan.candidates; number++) {
            for (i64 i = 0; i < count; i++) spans.choice[i] = number;
            plan.propose(spans, tensor);
            plan.square(spans, values, squares);
            sum_squares(spans, part, pitch);
            float* own = errors + number * MOST_SPANS;
            SIMD for (i64 i = 0; i < count; i++) own[i] = (is_first ? 0 : own[i]) + squares[i];
        }
    }

    // The first of the least wins.
    void settle(Spans& spans, const Tensor& tensor) {
        i64 count = spans.count;
        for (i64 i = 0; i < count; i++) spans.choice[i] = 0;
        for (i64 number = 1; number < plan.candidates; number++) {
            SIMD for (i64 i = 0; i < count; i++) {
                float error = errors[number * MOST_SPANS + i];
                spans.choice[i] = error < errors[i] ? number : spans.choice[i];
                errors[i] = min(error, errors[i]);
            }
        }
        plan.propose(spans, tensor);
    }
};
"""

QUANTIZE = r"""
// A piece is made of whole blocks. One that is too long to hold is loaded in parts, for each pass.
struct Quantizer {
    static constexpr i64 FETCHED_AHEAD = 3072;  // Values.

    const Quantizing& plan;
    const Operands& operands;
    Arena arena;
    const Layout& layout = plan.layout;
    Fields fields = Fields::first(operands);
    i64 most_values = plan.cut.height * plan.part;
    Spans& spans = *arena.take<Spans>(1);
    float* values = arena.buffer<float>(most_values + 8 * plan.part * plan.restores);
    u8* codes = arena.buffer<u8>(most_values);
    int* keys = arena.buffer<int>(8 * min<i64>(most_values / 8, MOST_SPANS));
    float* noise = arena.buffer<float>(most_values * plan.is_stochastic);
    Search search = {plan, operands, arena};
    const float* source = values;  // Of the part at hand, whose rows are `pitch` apart.
    i64 pitch = 0;
    Fetcher fetchers[2] = {};

    Tensor tensor_of(i64 index) const {
        Tensor tensor = {operands.given_scale ? Tensor::GIVEN : Tensor::BY_RULE};
        if (operands.measured) tensor.amax = tensor.measured = ((float*)operands.measured)[index];
        if (operands.amax) tensor.amax = fabsf(scalar(operands.amax, plan.amax_dtype, index));
        if (plan.has_amax_bits) tensor.amax = float_of((u64)operands.amax_bits);
        if (layout.is_per_tensor && operands.given_scale)
            spans.stored[0] = read<u32>(operands.given_scale + 4 * index);
        if (operands.multiplier) {
            tensor.multiplier = read<float>(operands.multiplier);
            tensor.headroom = float_of((u64)operands.headroom_bits);
            bool is_first = tensor.multiplier == 0 && plan.has_headroom;
            tensor.source = is_first ? Tensor::FIRST_DELAYED : Tensor::DELAYED;
        }
        return tensor;
    }

    // What no piece covers: tensor-wide scales, and padding.
    void prefill(i64) {
        if (plan.padded_bytes) __builtin_memset(fields.scale, 0, plan.padded_bytes);
        for (i64 index = 0; index < plan.tensors; index++) {
            spans.count = layout.is_per_tensor;
            float global_scale = plan.choose(spans, tensor_of(index));
            if (layout.is_per_tensor) write(fields.scale + 4 * index, spans.stored[0]);
            else write(fields.global_scale + 4 * index, global_scale);
        }
    }

    APART void load_part(Piece part) {
        spans.length = min(layout.group, max<i64>(round_up(part.width, 8), 8));
        pitch = max(round_up(part.width, spans.length), spans.length);
        spans.count = part.height * (pitch / spans.length);
        // Where x is contiguous, a later part follows this one. Two loops each fetch half of that.
        u64 step = plan.x.column_step, half = step <= 8 ? step / 2 : 0;
        u64 later = (u64)operands.x + plan.x.rows.offset_of(part.row) + (part.column + FETCHED_AHEAD) * step;
        fetchers[0] = {later, half}, fetchers[1] = {later + part.height * pitch * half, half};
        source = float_rows(plan.x, operands.x, part, pitch);
        if (source && !layout.hadamard && !plan.shows_infinity) return;
        load_rotated(plan.x, operands.x, part, layout.hadamard, values, pitch);
        repeat_edge(values, pitch, part);
        source = values;
    }

    template <Statistic WHICH> APART void measure(float* tops, bool is_first) {
        i64 count = spans.count, across = pitch / spans.length;
        measure_spans<WHICH>(source, count, spans.length, keys, fetchers[0]);
        if (plan.is_square) {
            for (i64 i = count - 1; i >= across; i--) keys[i - across] = max(keys[i - across], keys[i]);
            for (i64 i = across; i < count; i++) keys[i] = keys[i - across];
        }
        int* bits = (int*)tops;
        SIMD for (i64 i = 0; i < count; i++)
            bits[i] = key_of(is_first ? keys[i] : max(keys[i], key_of(bits[i])));
    }

    template <bool WRITES> void move_spans(const Grid& grid, u8* scale, u8* offset, Piece piece) {
        i64 count = min(spans.count / piece.height, grid.padded_columns);
        move_scales<WRITES>(layout, grid, scale, layout.scale_bytes, piece, count, spans.stored);
        if (layout.has_offset)
            move_scales<WRITES>(layout, grid, offset, 4, piece, count, (u32*)spans.offset);
    }

    APART void write_part(Piece part) {
        i64 count = part.height * pitch;
        if (plan.shows_infinity) {
            SIMD for (i64 i = 0; i < count; i++) values[i] += values[i] * 0;
        }
        if (plan.is_stochastic) fill_noise(plan, operands, part, (u32*)codes, noise, pitch);
        u8* data = fields.data + part.row * layout.row_bytes + part.column / 8 * layout.bits;
        for (i64 byte = 0, end = plan.restores ? 0 : part.width / 8 * layout.bits; byte < end; byte += 64)
            __builtin_prefetch(data + byte, 1);
        plan.encode(spans, source, noise, codes, fetchers[1]);
        u32 is_any_broken = 0;
        for (i64 i = 0; i < spans.count; i++) is_any_broken |= spans.is_broken[i];
        for (i64 i = 0; is_any_broken && i < spans.count; i++)
            if (spans.is_broken[i]) __builtin_memset(codes + i * spans.length, 0, spans.length);
        if (plan.restores) {
            restore_codes(layout, codes, part, pitch, spans.length, spans.step, spans.offset, values);
            store(plan.restored, operands.restored, part, values, pitch, true);
        } else {
            plan.pack(codes, pitch, data, layout.row_bytes, part.height, part.width);
        }
    }

    void quantize(Piece piece) {
        bool is_held = piece.width <= plan.part;
        if (is_held) load_part(piece);
        auto for_parts = [&](auto body) {
            for (i64 start = 0; start == 0 || start < piece.width; start += plan.part) {
                i64 width = min(plan.part, piece.width - start);
                Piece part = {piece.row, piece.height, piece.column + start, width};
                if (!is_held) load_part(part);
                body(part, start == 0);
            }
        };
        Tensor tensor = tensor_of(piece.row / layout.rows_per_tensor);
        if (!layout.is_per_tensor) {
            for_parts([&](Piece, bool is_first) {
                if (!layout.has_offset) return measure<MAGNITUDE>(spans.top[0], is_first);
                measure<HIGHEST>(spans.top[0], is_first), measure<DEPTH>(spans.top[1], is_first);
            });
            if (operands.given_scale)
                move_spans<false>(plan.given, operands.given_scale, operands.given_offset, piece);
        }
        if (plan.candidates) {
            for_parts([&](Piece part, bool is_first) {
                search.add(spans, tensor, part, source, pitch, is_first);
            });
            search.settle(spans, tensor);
        } else {
            plan.choose(spans, tensor);
        }
        if (!plan.restores && !layout.is_per_tensor)
            move_spans<true>(layout.grid, fields.scale, fields.offset, piece);
        for_parts([&](Piece part, bool) { write_part(part); });
    }

    void run(i64 item) {
        for_pieces(plan.cut, item, [&](Piece piece) { quantize(piece); });
    }
};
KERNEL(prefill, Quantizer, Quantizing, prefill)
KERNEL(quantize, Quantizer, Quantizing, run)
"""
